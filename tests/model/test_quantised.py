import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rota.model.layout import Split, Weight
from rota.model.logprobs import token_logprobs
from rota.model.memory import footprint
from rota.model.quantised import Codes, PackedWeight, Quantisation
from rota.parallel.group import Group
from tests.support.checkpoints import llama, save, with_lora
from tests.support.models import TOKENS, assert_close, hidden_states, load, their_logprobs


@given(st.sampled_from([4, 8]), st.integers(2, 40), st.integers(3, 70), st.sampled_from([0, 1e-3, 1, 50]))
def test_each_weight_is_within_a_step_of_its_group_and_the_same_on_any_rank(bits, size, inputs, spread):
    torch.manual_seed(inputs)
    matrix = torch.randn(5, inputs) * spread
    codes = Codes.of(matrix, Quantisation(bits, size))
    whole = PackedWeight.stack([codes], torch.float32).unpack()
    for exact, rounded in zip(matrix.split(size, 1), whole.split(size, 1), strict=True):
        step = (exact.amax(1).clamp_min(0) - exact.amin(1).clamp_max(0)) / (2**bits - 1)
        assert ((exact - rounded).abs().amax(1) <= step + 1e-5).all()
    for dim in 0, 1:
        layout = Weight((5, inputs), Split(dim, matrix.shape[dim], matrix.shape[dim]))
        parts = [PackedWeight.stack([codes.take(layout, Group(rank, 3))], torch.float32).unpack() for rank in range(3)]
        assert torch.equal(torch.cat(parts, dim), whole)


def test_a_row_worked_by_hand():
    codes = Codes.of(torch.tensor([[-1.0, 0.2, 6.5, 3.1, 15.0]]), Quantisation(4, 3))
    assert codes.codes.tolist() == [[0, 2, 15, 3, 15]]
    assert codes.matrix().tolist() == [[-1.0, 0.0, 6.5, 3.0, 15.0]]


@pytest.mark.parametrize("bits", [4, 8])
def test_it_trains_as_its_float_equal_does_and_keeps_no_float_copy(tmp_path, bits):
    quantisation, model = Quantisation(bits, 32), llama(hidden_size=96, num_hidden_layers=4)
    theirs = with_lora(model, save(tmp_path / "base", model))
    ours = load(save(tmp_path / "adapter", theirs), quantisation=quantisation)
    for name, parameter in theirs.named_parameters():
        if "base_layer" in name:
            parameter.data = Codes.of(parameter.data, quantisation).matrix()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        actual = token_logprobs(ours, hidden_states(ours, TOKENS[:-1]), torch.tensor(TOKENS[1:]), 1.0)
    expected = their_logprobs(theirs, TOKENS[:1], TOKENS[1:])
    (actual + expected).mean().backward()
    assert_close(actual, expected)
    first = theirs.base_model.model.model.layers[0].self_attn.q_proj.lora_A["default"].weight
    assert_close(next(module for module in ours.modules() if hasattr(module, "alpha")).a.grad, first.grad)
    assert max(saved) < 96 * 96  # the smallest matrix

    held = sum(p.nbytes for p in ours.parameters() if not (p.requires_grad or p.is_meta))
    held += sum(module.packed.nbytes for module in ours.modules() if getattr(module, "packed", None))
    calculated = footprint(ours.spec, 4, 4, packed_item_size=quantisation.bytes_per_weight()).weights
    assert calculated == held + sum(p.nbytes for n, p in model.model.layers[0].named_parameters() if "base_layer" in n)
