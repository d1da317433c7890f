"""Checks that need two real ranks. They share one launch of tests/support/two_ranks.py."""

import pytest
import torch

from rota.parallel.mesh import Mesh
from tests.support import two_ranks
from tests.support.checkpoints import llama, save, with_lora
from tests.support.launch import succeed
from tests.support.models import assert_close


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    """Return what each rank has found."""
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    out = tmp_path_factory.mktemp("ranks")
    folder = save(out / "actor", with_lora(llama(), save(out / "base", llama())))
    succeed(two_ranks.__file__, out, request.param, folder, out / "base", ranks=2, fork=True)
    return [torch.load(out / f"rank-{rank}.pt") for rank in range(2)]


def test_ranks_that_choose_different_tensor_sizes_all_get_an_error(ranks):
    assert all("Give all of them --tensor_parallel_size 2" in found["unequal sizes"] for found in ranks)


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp_cpu"])
def test_fsdp_shards_bf16_weights_beside_fp32_factors_and_finds_the_plain_gradients(ranks, strategy):
    expected, _ = ranks[0]["naive"]
    gradients, sharded_dtypes = ranks[0][strategy]
    assert sharded_dtypes == ["torch.bfloat16", "torch.float32"]
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).norm() < 0.02 * gradient.norm()


@pytest.mark.parametrize("layout", ["tensor parallel", "naive", "zero2", "fsdp"])
def test_the_first_rank_gets_one_ranks_snapshot_and_the_second_keeps_nothing(ranks, actor_dir, layout):
    first, second = (found["snapshots"][layout] for found in ranks)
    expected = two_ranks.snapshot_after_a_step(actor_dir, Mesh())
    assert second == {}
    assert first.keys() == expected.keys()
    for name, tensor in expected.items():
        # Adam's first step moves each weight by 1e-3, in a direction that rounding decides if its gradient is tiny.
        assert_close(first[name], tensor, 1e-6 if ".exp_avg" in name else 5e-4)


def test_an_overflow_in_one_ranks_part_is_refused_on_both(ranks):
    assert all("update overflowed, and is not saved" in found["overflow"] for found in ranks)


def test_a_restored_shard_does_not_keep_the_whole_tensor_in_memory(ranks):
    assert [found["shard"] for found in ranks] == [0.5, 0.5]
