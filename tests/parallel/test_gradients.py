import shutil

import pytest
import torch

from tests.support import gradients
from tests.support.checkpoints import PROJECTIONS, llama, save, with_lora
from tests.support.families import FAMILIES, adapted, tiny
from tests.support.launch import succeed
from tests.support.meta_format import save_meta
from tests.support.models import assert_close
from tests.support.recent_families import recent_model


@pytest.mark.parametrize(
    ("ranks", "tensor_sizes", "device"),
    [(2, [1, 2], "cpu"), (4, [2], "cpu"), pytest.param(2, [1, 2], "cuda", marks=pytest.mark.gpu)],
)
def test_every_layout_finds_one_ranks_gradients(tmp_path, ranks, tensor_sizes, device):
    """61 tokens and 3 KV heads split unevenly, three shards meet two ranks, and one sample leaves a replica idle."""
    if device == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    odd = llama(hidden_size=24, num_attention_heads=6, num_key_value_heads=3, tie_word_embeddings=True, mlp_bias=True)
    folders = [
        save(tmp_path / "odd", with_lora(odd, save(tmp_path / "base", odd))),
        save_meta(tmp_path / "actor", with_lora(llama(), lora_alpha=4, target_modules=[*PROJECTIONS, "lm_head"]), 3),
        save_meta(tmp_path / "critic", with_lora(llama(classifier=True), lora_alpha=4)),
    ]
    for family in FAMILIES if ranks == 2 else []:
        model = tiny(family)
        whole = save(tmp_path / f"{family}-whole", model)
        folders += [whole, save(tmp_path / family, adapted(model, whole))]
    folders.append(shutil.copytree(folders[0], tmp_path / "odd-4bit"))
    succeed(gradients.__file__, tmp_path, device, ",".join(map(str, tensor_sizes)), *folders, ranks=ranks, fork=True)
    assert_one_ranks_gradients(tmp_path, folders, ranks * len(tensor_sizes))


def test_replicas_of_transformers_modules_find_one_ranks_gradients(tmp_path):
    hybrid = recent_model("lfm2")
    adapter = with_lora(hybrid, save(tmp_path / "base", hybrid), target_modules=["q_proj", "in_proj", "w2"])
    folders = [save(tmp_path / "hybrid", adapter), save(tmp_path / "mixture-whole", recent_model("gpt_oss"))]
    succeed(gradients.__file__, tmp_path, "cpu", "1", *folders, ranks=2, fork=True)
    assert_one_ranks_gradients(tmp_path, folders, 2)


def assert_one_ranks_gradients(tmp_path, folders, file_count):
    expected = {
        (str(folder), count): gradients.one_update(folder, count, **gradients.options_of(folder))
        for folder in folders
        for count in (7, 1)
    }
    files = list(tmp_path.glob("tensor-*.pt"))
    assert len(files) == file_count
    for results in map(torch.load, files):
        for case, (expected_gradients, expected_metrics) in expected.items():
            assert_close(results[case][0], expected_gradients, 1e-5)
            assert results[case][1] == pytest.approx(expected_metrics, rel=1e-4)
