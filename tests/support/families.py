"""A tiny random model of each family, from transformers."""

import torch
import transformers

from tests.support.checkpoints import BOS, EOS, VOCAB_SIZE, with_lora

LLAMA_LIKE = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
LLAMA_LIKE |= {"num_attention_heads": 6, "num_key_value_heads": 3, "initializer_range": 0.15}
OPT = {"hidden_size": 24, "ffn_dim": 40, "num_hidden_layers": 2, "num_attention_heads": 3, "init_std": 0.15}
# Three heads split unevenly over two ranks, and are no power of two for ALiBi.
FAMILIES = {
    "mistral": ("mistral", LLAMA_LIKE | {"sliding_window": 5}),
    "qwen2": ("qwen2", LLAMA_LIKE | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", LLAMA_LIKE | {"head_dim": 8}),
    "gpt2": ("gpt2", {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 96, "initializer_range": 0.15}),
    "opt": ("opt", OPT),
    "opt-350m": ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 12, "init_std": 0.4}),
    "bloom": ("bloom", {"hidden_size": 24, "n_layer": 2, "n_head": 3, "initializer_range": 0.15}),
}


def tiny(family, seed=0, classifier=False, **settings):
    model_type, shape = FAMILIES[family]
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, num_labels=1, **tokens | shape | settings)
    torch.manual_seed(seed)
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    model = kind.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide their misuse
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def adapted(model, base_folder):
    """With LoRA on every projection in the blocks."""
    linear = torch.nn.Linear | transformers.pytorch_utils.Conv1D
    targets = [name for name, module in model.named_modules() if isinstance(module, linear) and ".1." in name]
    endings = sorted({name.rpartition(".")[2] for name in targets})
    return with_lora(model, base_folder, target_modules=endings, fan_in_fan_out=model.config.model_type == "gpt2")
