"""`rota check`: every check that starts a run, and then a look at every weight. It writes nothing."""

from rota.checkpointing import resume
from rota.config.train import TrainConfig
from rota.environments.rules import episode_seed
from rota.environments.runner import EpisodeRunner
from rota.errors import RotaError, explaining_paths
from rota.log import logger
from rota.parallel.device import DTYPES, free_memory
from rota.parallel.group import Group
from rota.parallel.mesh import world_size
from rota.trainer.memory_estimate import describe_memory
from rota.trainer.plan import Plan, make_plan
from rota.trainer.summary import describe_prompts, describe_run


def check(config: TrainConfig) -> None:
    """Check a run without starting it. Without torchrun, the number of ranks is --tensor_parallel_size."""
    ranks = world_size() if world_size() > 1 else config.tensor_parallel_size or 1
    plan = make_plan(config, ranks)
    with explaining_paths():
        start = resume.find_start(plan)
    logger.info(describe_run(plan, ranks))
    if config.env:
        _start_an_episode(plan)
    free_on_gpu = free_memory(plan.device) if plan.device.type == "cuda" else None
    logger.info(describe_memory(plan, plan.workload().budgets(plan.tensor_size, free_on_gpu), ranks))
    logger.info(resume.describe_start(start, plan))
    for base in {c.base.identity: c.base for c in plan.sources.checkpoints.values()}.values():
        base.check_values(DTYPES[plan.dtype])
    for model_name, checkpoint in plan.sources.checkpoints.items():
        for name, tensor in checkpoint.adapter.tensors().items():
            if not tensor.isfinite().all():
                raise RotaError(f"The {model_name}'s {name} has values that are not finite. Give another checkpoint.")
    logger.info("All checks passed.")


def _start_an_episode(plan: Plan) -> None:
    """Reset the environment for the first record, and show the prompt that the model would get."""
    rules = plan.episode_rules()
    assert rules is not None
    first = plan.training_set[0]
    runner = EpisodeRunner([(first, episode_seed(first, plan.config.seed, 1))], rules, plan.stop_ids, Group())
    with runner.playing() as (prompt,):
        if prompt is None:
            raise RotaError(runner.episodes()[0].failure)
        logger.info("\n".join(describe_prompts([prompt], plan.sources.tokenizer, plan.stop_ids)))
