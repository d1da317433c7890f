"""How each model family stores its weights and describes its shape in Hugging Face's format."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rota.errors import RotaError
from rota.model.spec import BandedScaling, ModelSpec, RotarySpec
from rota.weights.settings import Settings


@dataclass(frozen=True)
class ModuleNames:
    """A table from the layout's module names to a format's. {} is the layer's number."""

    table: Mapping[str, str]

    def module(self, name: str) -> str:
        layer = re.search(r"\d+", name)
        return self.table[name.replace(layer[0], "{}")].format(layer[0]) if layer else self.table[name]

    def tensor(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        return f"{self.module(module)}.{kind}"


@dataclass(frozen=True)
class Family:
    names: ModuleNames
    read_spec: Callable[[Settings], ModelSpec]


def _llama_spec(config: Settings) -> ModelSpec:
    config.require("hidden_act", "silu")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        width=width,
        mlp_width=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_width=config.count("head_dim", width // heads),
        context=config.count("max_position_embeddings", 2048),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rotary=_rotary_spec(config),
        tied_output=config.switch("tie_word_embeddings"),
        attention_bias=config.switch("attention_bias"),
        mlp_bias=config.switch("mlp_bias"),
    )


def _rotary_spec(config: Settings) -> RotarySpec:
    """transformers 5 keeps all of this in rope_parameters; earlier versions in rope_theta and rope_scaling."""
    values: dict[str, Any] = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    rope = Settings({"rope_type": values.get("type"), **values}, config.where)
    for settings in (config, rope):
        settings.require("partial_rotary_factor", 1)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    match rope.require("rope_type", "default", "linear", "llama3"):
        case "linear":
            return RotarySpec(theta, linear_factor=rope.number("factor"))
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            context = rope.count("original_max_position_embeddings")
            return RotarySpec(theta, banded=BandedScaling(rope.number("factor"), low, high, context))
    return RotarySpec(theta)


LLAMA = Family(
    ModuleNames(
        {
            "embedding": "model.embed_tokens",
            "layers.{}.attention_norm": "model.layers.{}.input_layernorm",
            "layers.{}.query": "model.layers.{}.self_attn.q_proj",
            "layers.{}.key": "model.layers.{}.self_attn.k_proj",
            "layers.{}.value": "model.layers.{}.self_attn.v_proj",
            "layers.{}.attention_out": "model.layers.{}.self_attn.o_proj",
            "layers.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
            "layers.{}.gate": "model.layers.{}.mlp.gate_proj",
            "layers.{}.up": "model.layers.{}.mlp.up_proj",
            "layers.{}.down": "model.layers.{}.mlp.down_proj",
            "norm": "model.norm",
            "output": "lm_head",
            "value_head": "score",
        }
    ),
    _llama_spec,
)

_FAMILIES = {"llama": LLAMA}


def family_of(config: Settings) -> Family:
    model_type = config.values.get("model_type")
    if model_type not in _FAMILIES:
        raise RotaError(f"{config.where}: model_type is {model_type!r}. Rota reads: {', '.join(_FAMILIES)}.")
    if config.values.get("quantization_config"):
        raise RotaError(f"{config.where} describes a quantised model. Give the original checkpoint.")
    return _FAMILIES[model_type]
