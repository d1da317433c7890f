"""The optional packages that some features need, and the error for one that is missing."""

import shlex

from rota.errors import RotaError

# The extras of setup.cfg. They are repeated here because a checkout can run without being installed.
REQUIREMENTS = {
    "datasets": ["datasets>=4"],
    "gem": ["gem-llm>=0.1"],
    "math": ["math-verify>=0.9", "sympy", "antlr4-python3-runtime==4.13.2"],
    "parquet": ["pyarrow>=15"],
    "ray": ["ray>=2.61,<2.62"],
    "reasoning-gym": ["reasoning-gym>=0.1.23"],
    "tensorboard": ["tensorboard>=2.22"],
    "textarena": ["textarena>=0.7"],
    "wandb": ["wandb>=0.32"],
}


def missing_extra(feature: str, extra: str) -> RotaError:
    """Return the error for a feature whose extra is not installed.

    The command names the extra's own packages and not Rota, so it works wherever Rota was installed from.
    """
    command = shlex.join(["pip", "install", *REQUIREMENTS[extra]])
    return RotaError(f"{feature} needs the {extra} extra. Install its packages with: {command}")
