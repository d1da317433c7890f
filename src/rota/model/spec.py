"""What a decoder is made of. A spec names features, never families."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BandedScaling:
    """Llama 3's: slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""

    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True)
class RotarySpec:
    theta: float = 10000.0
    linear_factor: float = 1.0
    banded: BandedScaling | None = None


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    norm_eps: float
    rotary: RotarySpec
    tied_output: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
