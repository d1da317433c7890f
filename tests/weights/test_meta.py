import json

import pytest
import torch

from rota import RotaError
from rota.model.layout import body_size
from rota.weights.checkpoint import open_checkpoint
from rota.weights.meta import read_params
from rota.weights.settings import Settings
from tests.support.checkpoints import PROJECTIONS, edit_json, llama, with_lora
from tests.support.launch import ROOT
from tests.support.meta_format import save_meta
from tests.support.models import TOKENS, assert_close, load, our_logits, our_values, their_logits, their_values


@pytest.mark.parametrize("embedding_dim", [0, 1])
@pytest.mark.parametrize("shards", [1, 2, 3, 11])
def test_shards_give_the_logits_of_the_model_that_they_were_made_from(tmp_path, shards, embedding_dim):
    model = with_lora(llama(), target_modules=[*PROJECTIONS, "lm_head"], lora_alpha=4)
    assert_close(our_logits(load(save_meta(tmp_path, model, shards, embedding_dim))), their_logits(model))


@pytest.mark.parametrize("lora", [False, True])
def test_a_verifier_gives_the_classifiers_scores(tmp_path, lora):
    model = llama(classifier=True)
    model = with_lora(model, lora_alpha=4) if lora else model
    assert_close(our_values(load(save_meta(tmp_path, model, shards=2))), their_values(model))


def test_llama_3s_params(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = llama(
        intermediate_size=128,
        max_position_embeddings=131072,
        rope_parameters=rope | {"original_max_position_embeddings": 8192},
    )
    params = {
        "rope_theta": 5e5,
        "use_scaled_rope": True,
        "ffn_dim_multiplier": 1.3,
        "multiple_of": 32,
        "vocab_size": 61,
    }
    tokens = TOKENS * 20  # the scaled frequencies are slow
    assert_close(our_logits(load(save_meta(tmp_path, model, **params)), tokens), their_logits(model, tokens))


@pytest.mark.parametrize(
    ("name", "parameters", "rotary_factor"),
    [
        ("llama-2-7b", 6_738_415_616 - 32000 * 4096, None),
        ("llama-2-13b", 13_015_864_320 - 32000 * 5120, None),
        ("llama-3-8b", 8_030_261_248 - 128256 * 4096, None),
        ("llama-3.2-1b", 1_235_814_400, 32),
    ],
)
def test_the_shipped_shapes_have_the_published_sizes_less_the_output(name, parameters, rotary_factor):
    spec = read_params(Settings.read(ROOT / "config" / f"{name}.json"))
    assert body_size(spec) == parameters
    assert (spec.rotary.banded and spec.rotary.banded.factor) == rotary_factor


def remove_keys(folder, *keys, shards="*"):
    for file in folder.glob(f"consolidated.0{shards}.pth"):
        torch.save({key: tensor for key, tensor in torch.load(file).items() if key not in keys}, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: remove_keys(f, "layers.1.feed_forward.w2.weight"), "lacks layers.1.feed_forward.w2.weight"),
        (lambda f: remove_keys(f, "tok_embeddings.weight"), "lacks tok_embeddings.weight"),
        (lambda f: remove_keys(f, "norm.weight", shards=1), r"01.pth lacks norm.weight"),
        (lambda f: remove_keys(f, "layers.1.attention.lora_b_wq.weight"), "lacks layers.1.attention.lora_b_wq"),
        (lambda f: (f / "consolidated.01.pth").unlink(), "One is missing"),
        (lambda f: (f / "consolidated.02.pth").unlink(), "has the shape"),
        (lambda f: (f / "consolidated.02.pth").write_bytes(b"cut short"), "02.pth cannot be read"),
        (lambda f: torch.save({"norm.weight": json.JSONDecoder}, f / "consolidated.00.pth"), "not safe to load"),
        (lambda f: (f / "params.json").unlink(), "no params.json"),
        (lambda f: edit_json(f / "params.json", n_layers=1), "no place in the model: layers.1"),
        (lambda f: edit_json(f / "params.json", multiple_of=256), "has the shape"),
        (lambda f: edit_json(f / "params.json", n_heads="4"), "n_heads should be a positive whole number"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, damage, message):
    damage(save_meta(tmp_path, with_lora(llama(), lora_alpha=4), shards=3))
    with pytest.raises(RotaError, match=message):
        open_checkpoint(str(tmp_path))
