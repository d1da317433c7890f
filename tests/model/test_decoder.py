import pytest
import torch
import transformers

from rota.model.logprobs import token_logprobs
from rota.weights.families import LLAMA
from tests.support.checkpoints import PROJECTIONS, llama, save, with_lora
from tests.support.models import TOKENS, assert_close, hidden_states, load, our_logits, their_logits, their_logprobs

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # puts a frequency in each of the three bands
}
SHAPES = {
    "grouped": {},
    "multi-head": {"num_key_value_heads": 4},
    "multi-query": {"num_key_value_heads": 1},
    "tied": {"tie_word_embeddings": True},
    "llama 3 rotary": {"rope_parameters": LLAMA3_ROPE},
    "linear rotary": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}},
    "wide heads": {"head_dim": 12},
    "biases": {"attention_bias": True, "mlp_bias": True},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_transformers(tmp_path, shape):
    model = llama(**SHAPES[shape])
    assert_close(our_logits(load(save(tmp_path, model))), their_logits(model))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("shape", "targets"),
    [
        *((shape, PROJECTIONS) for shape in SHAPES),
        ("grouped", ["q_proj", "v_proj"]),
        ("grouped", ["up_proj", "lm_head"]),
    ],
)
def test_lora_gradients_match_peft(tmp_path, shape, targets):
    model = llama(**SHAPES[shape])
    theirs = with_lora(model, save(tmp_path / "base", model), target_modules=targets)
    ours = load(save(tmp_path / "adapter", theirs))
    weights = torch.linspace(-1, 2, len(TOKENS) - 1)

    expected = their_logprobs(theirs, TOKENS[:1], TOKENS[1:], temperature=0.7)
    (expected * weights).mean().backward()
    actual = token_logprobs(ours, hidden_states(ours, TOKENS[:-1]), torch.tensor(TOKENS[1:]), temperature=0.7)
    (actual * weights).mean().backward()

    assert_close(actual, expected)
    loras = [module for module in ours.modules() if hasattr(module, "alpha")]
    assert 2 * len(loras) == sum(parameter.requires_grad for parameter in theirs.parameters())
    for lora in loras:
        module = theirs.base_model.model.get_submodule(LLAMA.names.module(lora.name))
        assert lora.a.grad.abs().max() > 1e-2
        assert_close(lora.a.grad, module.lora_A["default"].weight.grad)
        assert_close(lora.b.grad, module.lora_B["default"].weight.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_near_fp32s(actor_dir, dtype):
    exact = our_logits(load(actor_dir))
    error = (our_logits(load(actor_dir, dtype=dtype)) - exact).norm() / exact.norm()
    assert 0 < error < 8 * torch.finfo(dtype).eps


@pytest.mark.hub
def test_smollm2_logits_match_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = transformers.AutoTokenizer.from_pretrained(name)("Natalia sold 48 clips in April, and half").input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        # Its logits reach 30, where the tiny models' reach 3.
        assert_close(our_logits(load(name), tokens), their_logits(theirs, tokens), 1e-3)
