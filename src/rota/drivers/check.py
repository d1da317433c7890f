"""`rota check`: all that opens a run, and then a look at every weight. It writes nothing."""

from rota.config.train import TrainConfig
from rota.drivers import resuming
from rota.drivers.budgets import Workload
from rota.drivers.estimate import describe_memory
from rota.drivers.opening import describe_run
from rota.drivers.plan import explaining_paths, make_plan
from rota.errors import RotaError
from rota.parallel.device import DTYPES, free_memory
from rota.parallel.mesh import world_size
from rota.report.console import say


def check(config: TrainConfig) -> None:
    """Without torchrun, it takes the ranks to be those of --tensor_parallel_size."""
    ranks = world_size() if world_size() > 1 else config.tensor_parallel_size or 1
    plan = make_plan(config, ranks)
    with explaining_paths():
        start = resuming.find_start(plan, resuming.describe(plan))
    say(describe_run(plan, ranks))
    free_on_gpu = free_memory(plan.device) if plan.device.type == "cuda" else None
    say(describe_memory(plan, Workload.of(plan).budgets(plan.tensor_size, free_on_gpu), ranks))
    say(resuming.describe_start(start, plan))
    for base in {c.base.identity: c.base for c in plan.cast.checkpoints.values()}.values():
        base.check_values(DTYPES[plan.dtype])
    for role, checkpoint in plan.cast.checkpoints.items():
        for name, tensor in checkpoint.adapter.tensors().items():
            if not tensor.isfinite().all():
                raise RotaError(f"The {role}'s {name} has values that are not finite. Give another checkpoint.")
    say("All checks passed.")
