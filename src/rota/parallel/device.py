"""Choosing this rank's device and number type, and watching its memory."""

import ctypes
import mmap
import os
import re
import resource
import sys
from pathlib import Path

import torch

from rota.errors import RotaError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def choose_device(name: str) -> torch.device:
    """Under torchrun, each rank takes the GPU of its local rank."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if not gpus:
        raise RotaError(f"--device is {name}, but PyTorch {torch.__version__} sees no GPU. Use --device cpu.")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_ranks > gpus:
        raise RotaError(
            f"torchrun started {local_ranks} ranks here, but PyTorch sees {gpus} GPU(s). "
            f"Use --nproc_per_node {gpus}, or --device cpu."
        )
    _, _, index = name.partition(":")
    if index and local_ranks > 1:
        raise RotaError(f"--device {name} would put all ranks on one GPU. Choose with CUDA_VISIBLE_DEVICES.")
    if index and int(index) >= gpus:
        raise RotaError(f"--device is {name}, but the last GPU that PyTorch sees is cuda:{gpus - 1}.")
    return torch.device("cuda", int(index or os.environ.get("LOCAL_RANK", "0")))


def claim(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's attention plans anew for each shape, and here nearly every call has a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)


def choose_dtype(name: str, device: torch.device) -> str:
    """A CPU stays at fp32 unless told, so that a command gives the same run on every CPU."""
    if name != "auto":
        return name
    if device.type == "cpu":
        return "fp32"
    has_native_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return "bf16" if has_native_bf16 else "fp16"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back at once: each micro-batch would fault the same pages in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it accepts


def in_huge_pages(untouched: torch.Tensor) -> torch.Tensor:
    """Ask Linux for them. A large tensor that is read in scattered places otherwise waits for the page tables."""
    if untouched.is_cpu and untouched.nbytes > 2**26 and hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.c_void_p(untouched.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(untouched.nbytes), mmap.MADV_HUGEPAGE)
    return untouched


def release_memory(device: torch.device) -> None:
    """Hand freed blocks back to the system: both allocators keep them for reuse otherwise."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def free_memory(device: torch.device) -> int | None:
    """In bytes, where the system says."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    meminfo = Path("/proc/meminfo")
    available = re.search(r"MemAvailable:\s*(\d+) kB", meminfo.read_text()) if meminfo.exists() else None
    return int(available[1]) * 2**10 if available else None


def memory_mb(device: torch.device) -> float:
    """What this process holds: in tensors on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device) / 2**20
    return _status_mb("VmRSS") or peak_memory_mb(device)


def peak_memory_mb(device: torch.device) -> float:
    """The most that it has held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    # On Linux, getrusage would start from the parent process's peak.
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return _status_mb("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def _status_mb(key: str) -> float | None:
    status = Path("/proc/self/status")
    found = re.search(rf"{key}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) / 2**10 if found else None
