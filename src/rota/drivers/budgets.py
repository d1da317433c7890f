"""Choosing, once, how much work goes through the device at a time, and by which kernels."""

from collections.abc import Sequence

import torch

from rota.config.train import TrainConfig
from rota.drivers.plan import Plan
from rota.errors import RotaError
from rota.model.attention import Kernel, PlainKernel, kernel_fault
from rota.model.flash import FlashKernel
from rota.model.memory import WORKSPACE, Footprint, footprint
from rota.parallel.device import DTYPES
from rota.parallel.mesh import Mesh
from rota.phases.context import Budgets, Context
from rota.report.console import warn

# A CPU's products are at full speed from a few hundred rows up, so more would only cost memory.
_CPU_MICRO_TOKENS, _CPU_CACHE_TOKENS = 512, 12288
_MOST_MICRO_TOKENS = 16384
_LEAST_MICRO_TOKENS = 1024  # that keep a GPU busy
_USABLE = 0.85  # of what the weights leave: the rest is for fragmentation and libraries


def make_context(plan: Plan, mesh: Mesh) -> Context:
    config = plan.config
    if mesh.device.type == "cpu":
        budgets = Budgets(
            config.max_micro_tokens or _CPU_MICRO_TOKENS,
            config.max_cache_tokens or _CPU_CACHE_TOKENS,
            recompute=config.recompute == "on",
        )
        return Context(mesh, budgets, config.max_buffer_size, plan.longest_sequence, warn=warn)
    footprints = [
        footprint(
            checkpoint.base.spec,
            max((lora.rank for lora in checkpoint.adapter.loras.values()), default=config.lora_rank),
            DTYPES[plan.dtype].itemsize,
            mesh.tensor.size,
        )
        for checkpoint in plan.cast.checkpoints.values()
    ]
    footprints[2:] = [reward_model.without_training() for reward_model in footprints[2:]]
    free = min(mesh.gather(torch.cuda.mem_get_info(mesh.device)[0]))
    budgets = fit_budgets(config, footprints, free, plan.longest_sequence)
    # A graph that holds collectives needs more care than it has had.
    cuda_graphs = config.cuda_graphs and mesh.tensor.size == 1
    return Context(
        mesh, budgets, config.max_buffer_size, plan.longest_sequence, _choose_kernel(plan, mesh), cuda_graphs, warn
    )


def fit_budgets(config: TrainConfig, roles: Sequence[Footprint], free: int, longest: int) -> Budgets:
    """`roles` starts with the actor. What the flags give is kept."""
    spare = [_USABLE * (free - role.weights - role.training_state - WORKSPACE) for role in roles]
    if min(spare) <= 0:
        needed = max(role.weights + role.training_state + WORKSPACE for role in roles)
        raise RotaError(
            f"A model and its optimizer need {needed / 2**30:.1f} GB, but the GPU has {free / 2**30:.1f} GB free. "
            "Split the model over more GPUs with --tensor_parallel_size, or use a smaller one."
        )
    plainly = min(room // role.kept_per_token for room, role in zip(spare, roles, strict=True))
    recomputing = min(room // role.kept_per_token_recomputing for room, role in zip(spare, roles, strict=True))
    is_short = plainly < max(longest, config.max_micro_tokens or _LEAST_MICRO_TOKENS)
    recompute = is_short if config.recompute == "auto" else config.recompute == "on"
    micro_tokens = config.max_micro_tokens or int(min(recomputing if recompute else plainly, _MOST_MICRO_TOKENS))
    for_cache = max(spare[0] - micro_tokens * roles[0].prefill_per_token, 0)
    return Budgets(
        max(micro_tokens, 1), config.max_cache_tokens or int(for_cache // roles[0].cache_per_token) or 1, recompute
    )


def _choose_kernel(plan: Plan, mesh: Mesh) -> Kernel:
    if plan.dtype == "fp32":
        return PlainKernel
    specs = {checkpoint.base.spec for checkpoint in plan.cast.checkpoints.values()}
    faults = [kernel_fault(FlashKernel, spec, DTYPES[plan.dtype], mesh.device) for spec in specs]
    if fault := next((fault for found in mesh.gather(faults) for fault in found if fault), None):
        warn(f"Flash attention failed its check ({fault}), so attention runs on the plain, slower kernel.")
        return PlainKernel
    return FlashKernel
