import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rota.model.flops import forward_flops
from rota.weights.checkpoint import open_checkpoint
from tests.support.checkpoints import llama
from tests.support.models import TOKENS


def test_it_is_pytorchs_count_without_the_masked_half_of_attention(actor_dir):
    model, length = llama(attn_implementation="eager"), len(TOKENS)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.tensor([TOKENS]))
    masked = 4 * 2 * 32 * length * (length - 1) // 2
    spec = open_checkpoint(str(actor_dir)).base.spec
    assert forward_flops(spec, [TOKENS], length) == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)


def test_a_shared_prefix_counts_once(actor_dir):
    spec = open_checkpoint(str(actor_dir)).base.spec
    one, prefix = forward_flops(spec, [[*TOKENS, 3]]), forward_flops(spec, [TOKENS])
    assert forward_flops(spec, [[*TOKENS, 3], [*TOKENS, 4]]) == 2 * one - prefix
