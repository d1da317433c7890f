"""The config of `rota detached`: the flags of `rota train`, and those of the workers."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from rota.config.flags import Section
from rota.config.train import TrainConfig
from rota.config.values import Count, Natural, Number, Positive, Seconds, Strategy

_STRATEGY_NAMES = {"plain": "naive", "gemini": "fsdp", "gemini_cpu": "fsdp_cpu", "fsdp2": "fsdp"}


def _strategy(value: Any) -> str:
    name = str(value).lower().replace("-", "_").removeprefix("colossalai_")
    return _STRATEGY_NAMES.get(name, name)


def _variable_names(value: Any) -> tuple[str, ...]:
    names = tuple(value if isinstance(value, list | tuple) else str(value).replace(",", " ").split())
    if not all(str(name).isidentifier() for name in names):
        raise ValueError("should name environment variables, as in JUDGE_KEY,HF_TOKEN")
    return names


class DetachedConfig(TrainConfig):
    """Every flag of `rota detached`, apart from ColossalChat's."""

    num_makers: Count = Section.WORKERS.flag(
        1,
        "The number of makers, which are the workers that sample and score responses. Each holds all the models.",
        "free",
    )
    num_trainers: Count = Section.WORKERS.flag(
        1,
        "The number of trainers, which are the workers that update the weights. They are data-parallel replicas.",
        "free",
    )
    trainer_strategy: Annotated[Strategy, BeforeValidator(_strategy)] = Section.WORKERS.flag(
        "naive",
        "How the trainers share their work. With naive or ddp, each holds everything. zero2 shards the optimizer, "
        "and fsdp also shards the weights. zero2_cpu and fsdp_cpu keep the shards in the host's memory. "
        "ColossalChat's names for these work too.",
        "free",
    )
    maker_strategy: Annotated[Literal["naive"], BeforeValidator(_strategy)] = Section.WORKERS.flag(
        "naive", "How the makers run their models. The only choice is naive, in which each holds whole models.", "free"
    )
    max_staleness: Natural = Section.WORKERS.flag(
        1,
        "Responses may be sampled with weights that are up to this many rounds old. With 0, the makers and the "
        "trainers take turns.",
        "free",
    )
    experience_batch_size: Count | None = Section.WORKERS.flag(
        None, "The number of prompts that a maker takes at a time. Default: an equal share of the round.", "free"
    )
    max_buffered_batches: Count = Section.WORKERS.flag(
        16, "The makers pause while this many batches wait to be trained on, unless the next round needs more.", "free"
    )
    ray_address: str | None = Section.WORKERS.flag(
        None, "The Ray cluster to join, as auto or HOST:PORT. Default: Rota starts a local instance of Ray.", "free"
    )
    cpus_per_worker: Positive | None = Section.WORKERS.flag(
        None, "The number of CPU cores that each worker reserves and uses. Default: an equal share.", "free"
    )
    gpus_per_worker: Annotated[Number, Field(gt=0, le=1)] = Section.WORKERS.flag(
        1.0, "The share of a GPU that each worker reserves. With less than 1, several workers share one GPU.", "free"
    )
    worker_env: Annotated[tuple[str, ...], PlainValidator(_variable_names)] | None = Section.WORKERS.flag(
        None, "The environment variables to pass on to the workers, such as an API key. Default: none of yours.", "free"
    )
    worker_timeout: Seconds = Section.WORKERS.flag(
        7200.0, "A worker that spends this long on one batch or one round is treated as dead.", "free"
    )
    debug: bool = Section.WORKERS.flag(
        False, "Log each transfer of samples and of weights between the workers.", "free"
    )

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if (self.tensor_parallel_size or 1) > 1:
            raise ValueError(
                "Detached workers are not tensor parallel. Leave --tensor_parallel_size out; "
                "--trainer_strategy fsdp splits the trainers' models."
            )
        if ":" in self.device:
            raise ValueError(
                f"Ray deals out the GPUs, so --device {self.device} cannot hold. Set CUDA_VISIBLE_DEVICES."
            )
        if self.gpus_per_worker < 1 < self.num_trainers:
            raise ValueError("NCCL needs a GPU for each trainer. Use one trainer, or leave --gpus_per_worker out.")
        return self
