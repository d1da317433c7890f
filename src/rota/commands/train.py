"""`rota train`: reinforcement learning, with the models taking turns on each device."""

from rota.checkpointing.manager import lock_folders
from rota.checkpointing.rl_manager import RlCheckpointManager
from rota.config.train import TrainConfig
from rota.engine.session import Session
from rota.log import logger
from rota.monitoring.html import REPORT_FILE
from rota.parallel.mesh import open_mesh
from rota.stopping import StopWatcher
from rota.trainer.hooks import Callbacks
from rota.trainer.loop import resume, run_rounds
from rota.trainer.memory_estimate import describe_memory
from rota.trainer.plan import make_plan
from rota.trainer.result import TrainResult, result_of
from rota.trainer.rl import RlTrainer
from rota.trainer.shutdown import handle_stop
from rota.trainer.summary import describe_run


def run_train(config: TrainConfig, watcher: StopWatcher, callbacks: Callbacks | None = None) -> TrainResult:
    """Start the run that the config describes, or resume it."""
    checkpoints = None
    with handle_stop(watcher):
        plan = make_plan(config)
        with open_mesh(plan.device, plan.tensor_size) as mesh, lock_folders(plan.paths, mesh):
            checkpoints = RlCheckpointManager(plan, mesh, watcher)
            logger.info(describe_run(plan, mesh.hosts.size))
            with Session.for_workload(plan.workload(), mesh) as session:
                trainer = RlTrainer(plan, session, callbacks)
                resume(trainer, checkpoints)
                logger.info(describe_memory(plan, session.context.budgets, mesh.hosts.size))
                with trainer.trainer_hooks.around("fit"), trainer.maker_hooks.around("loop"):
                    run_rounds(trainer, checkpoints)
    result = result_of(config, checkpoints)
    if (page := result.log_dir / REPORT_FILE).is_file():
        logger.info(f"The report is in {page}")
    return result
