import pytest
import torch

from rota.model import logprobs
from tests.support.checkpoints import llama, save
from tests.support.launch import succeed
from tests.support.models import assert_close, load

MEASURE_GROWTH = """
import sys, torch
from rota.model.logprobs import token_logprobs
from rota.parallel.device import peak_memory_mb
from tests.support.models import CPU, load

model = load(sys.argv[1])
hidden, targets = torch.randn(8 * 2048, 8, requires_grad=True), torch.randint(128256, (8 * 2048,))
before = peak_memory_mb(CPU)
token_logprobs(model, hidden, targets, 1.0).sum().backward()
assert hidden.grad.abs().sum() > 0
print(peak_memory_mb(CPU) - before)
"""


@pytest.mark.parametrize("rows_per_chunk", [1, 4, 100])
def test_chunks_give_the_plain_result_and_gradient(actor_dir, monkeypatch, rows_per_chunk):
    monkeypatch.setitem(logprobs.LOGITS_PER_CHUNK, "cpu", 61 * rows_per_chunk)
    hidden, targets, weights = torch.randn(10, 32, requires_grad=True), torch.randint(61, (10,)), torch.randn(10)
    expected = (llama().lm_head(hidden) / 1.3).log_softmax(-1)[range(10), targets]
    actual = logprobs.token_logprobs(load(actor_dir), hidden, targets, 1.3)
    assert_close(actual, expected, 1e-5)
    assert_close(*(torch.autograd.grad(result @ weights, hidden)[0] for result in (actual, expected)), 1e-5)


def test_a_large_vocabulary_adds_under_a_gigabyte(tmp_path):
    """The logits of these 8 x 2,048 tokens would take 8.4 GB."""
    model = llama(vocab_size=128256, hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
    assert float(succeed("-c", MEASURE_GROWTH, save(tmp_path, model)).stdout) < 1000
