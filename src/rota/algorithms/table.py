"""The table of algorithms that `--algorithm` chooses from.

A row names its functions instead of importing them, so that flags can be checked before torch is imported.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Algorithm:
    """An advantage function, a loss, and the settings that go with them."""

    advantage_fn: str  # the name of a function in advantages.py
    loss_fn: str  # the name of a function in losses.py, unless --policy_loss is given
    has_critic: bool = False
    needs_groups: bool = False  # whether it compares several samples of each prompt
    needs_teacher: bool = False
    kl_placement: Literal["reward", "loss"] = "reward"  # unless --kl_placement is given
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for other flags that are not given


# A rule cannot be fooled as a reward model can, so it needs no KL penalty. A round is one pass of four steps.
_FOR_RULES = {"kl_coef": 0.0, "log_kl": False, "inner_epochs": 1, "max_batch_size": 64}
_IN_GROUPS = {**_FOR_RULES, "samples_per_prompt": 8, "rollout_size": 32}


def _like_grpo(loss_fn: str, **defaults: Any) -> Algorithm:
    return Algorithm("grpo", loss_fn, needs_groups=True, kl_placement="loss", defaults=_IN_GROUPS | defaults)


ALGORITHMS = {
    "ppo": Algorithm("whitened_gae", "ppo_clip", has_critic=True),
    "grpo": Algorithm("grpo", "ppo_clip", needs_groups=True, kl_placement="loss"),
    "rloo": Algorithm("rloo", "ppo_clip", needs_groups=True),
    "dr_grpo": _like_grpo("ppo_clip", scale_advantages="none", loss_aggregation="constant"),
    "dapo": _like_grpo("ppo_clip", clip_range_high=0.28, dynamic_sampling=True),
    "gspo": _like_grpo("gspo", loss_aggregation="sequence"),
    "cispo": _like_grpo("cispo"),
    "reinforce_pp": Algorithm("reinforce_pp", "ppo_clip", defaults=_FOR_RULES),
    "distill": Algorithm(
        "immediate", "ppo_clip", needs_teacher=True, defaults=_FOR_RULES | {"rollout_size": 64, "max_batch_size": 16}
    ),
}

POLICY_LOSSES = (*dict.fromkeys(row.loss_fn for row in ALGORITHMS.values()), "ratio_mask")

# The clip ranges that suit a loss, whichever algorithm it is used with.
LOSS_DEFAULTS: Mapping[str, Mapping[str, float]] = {
    "gspo": {"clip_range": 3e-4, "clip_range_high": 4e-4},
    "cispo": {"clip_range_high": 4.0},
}


def defaults_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that the algorithm and the policy loss among some flags give the others."""
    row = ALGORITHMS.get(str(flags.get("algorithm", "ppo")).lower())
    if row is None:
        return {}
    for_loss = LOSS_DEFAULTS.get(str(flags.get("policy_loss") or row.loss_fn).lower(), {})
    # A loss's ranges belong together, so neither is kept if the user has set the lower one or replaced the loss.
    is_replaced = flags.get("loss_fn") or ("clip_range" in for_loss and "clip_range" in flags)
    return {**row.defaults, **({} if is_replaced else for_loss)}
