"""The public losses, and the parts for writing one. They are defined in algorithms/."""

from rota.algorithms.aggregation import loss_weights
from rota.algorithms.batch import LossBatch
from rota.algorithms.kl import estimate_kl
from rota.algorithms.losses import cispo, clipped_value, gspo, ppo_clip, probability_ratio, ratio_mask, sft

__all__ = [
    "LossBatch",
    "cispo",
    "clipped_value",
    "estimate_kl",
    "gspo",
    "loss_weights",
    "ppo_clip",
    "probability_ratio",
    "ratio_mask",
    "sft",
]
