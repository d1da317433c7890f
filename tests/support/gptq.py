"""GPTQ files, packed with Python's integers."""

import torch

from tests.support.checkpoints import llama


def packed(rows, bits):
    """Each row as one long number, lowest bits first, cut into signed words."""
    words = []
    for row in rows.tolist():
        data = sum(number << bits * place for place, number in enumerate(row)).to_bytes(len(row) * bits // 8, "little")
        words.append([int.from_bytes(data[at : at + 4], "little", signed=True) for at in range(0, len(data), 4)])
    return torch.tensor(words, dtype=torch.int32)


def gptq_state(model, bits, group_size, with_g_idx=False):
    """Random codes in place of each matrix. The model is given the weights that they stand for."""
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if (".layers." in name or ".h." in name) and getattr(module, "weight", torch.empty(0)).ndim == 2:
            weight = module.weight.data if isinstance(module, torch.nn.Linear) else module.weight.data.T
            outputs, inputs = weight.shape
            group = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
            group = group[torch.randperm(inputs)] if with_g_idx else group
            q, z = torch.randint(2**bits, (inputs, outputs)), torch.randint(2**bits, (group.max() + 1, outputs))
            scales = (torch.rand(z.shape) * 0.3 / 2**bits).half()
            weight.copy_((scales.float()[group] * (q - z[group] - 1)).T)
            del state[f"{name}.weight"]
            state.setdefault(f"{name}.bias", torch.zeros(outputs))
            state |= {f"{name}.qweight": packed(q.T, bits).T.contiguous(), f"{name}.qzeros": packed(z, bits)}
            state |= {f"{name}.scales": scales} | ({f"{name}.g_idx": group.int()} if with_g_idx else {})
    return state


def wide_llama():
    return llama(hidden_size=64, intermediate_size=96)
