"""The flags of `rota report`."""

from pydantic import BaseModel, Field

from rota.config.train import TrainConfig
from rota.config.values import PathText


class ReportConfig(BaseModel):
    model_config = TrainConfig.model_config

    log_dir: PathText = Field(description="The --log_dir of a PPO run, which may be under way or have been moved.")
