"""Starts a local Ray instance that talks only to this machine, or connects to an existing cluster."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from rota.errors import RotaError
from rota.extras import missing_extra

# A local instance inherits only the environment variables that match `_PASSED_ON` and do not match `_SECRET`.
_PASSED_ON = (
    *("PATH", "LANG", "LC_*", "TZ", "TMPDIR", "USER", "PYTHON*", "VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH"),
    *("CUDA_*", "NCCL_*", "PYTORCH_*", "TORCH_*", "OMP_*", "MKL_*", "RAY_*"),
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"),
)
_SECRET = ("*TOKEN*", "*SECRET*", "*PASSWORD*", "*KEY*", "*CREDENTIAL*", "RAY_ADDRESS")
# Without these, Ray opens a socket toward a public host to find its own address, and sends usage statistics.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_AT_FULL_PRIORITY = {"RAY_worker_niceness": "0"}  # by default any other program would starve the workers
_TOKEN = secrets.token_hex(32)

_local_homes: list[str] = []  # the user's real home folder, while a local instance runs with a temporary one


def require_ray() -> None:
    """Raise `RotaError` if Ray is not installed."""
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("Detached mode", "ray")


def worker_home() -> dict[str, str]:
    """Return the environment variables that give a local instance's workers the user's real home folder."""
    return {"HOME": _local_homes[-1]} if _local_homes else {}


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[bool]:
    """Connect to the cluster at `address` for the block, or start a local instance if there is no address.

    Yields whether Ray itself shuts down with the block, as a local instance does. If the caller has already connected
    to Ray, that connection is used and left open.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield False
    else:
        with _joined(address) if address else local_instance():
            yield not address


@contextlib.contextmanager
def local_instance() -> Iterator[None]:
    """Run a private Ray instance for the block: on loopback only, with token authentication and a temporary home."""
    with contextlib.ExitStack() as undo:
        home = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="rota-", dir=_short_temp())))
        # Unless the home folder has this file, Ray queries the cloud providers' metadata addresses to detect its host.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        _local_homes.append(str(Path.home()))
        undo.callback(_local_homes.pop)
        authentication = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": _token_file(home)}
        ray_variables = _LOOPBACK_ONLY | _AT_FULL_PRIORITY | authentication
        undo.enter_context(_environment({**os.environ, **ray_variables}))
        import ray
        from ray._private import ray_constants

        undo.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before the variables were set
        undo.callback(ray.shutdown)
        temp_dir = str(home / "r")  # Ray opens this folder to all users, so it is inside a private one
        with _environment(_without_secrets(os.environ) | ray_variables | {"HOME": str(home)}):
            _init(address="local", include_dashboard=False, num_gpus=torch.cuda.device_count(), _temp_dir=temp_dir)
        yield


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    """Connect to an existing cluster for the block."""
    import ray

    if "://" in address:
        raise RotaError(f"--ray_address {address} is for Ray Client. Run Rota on one of the cluster's machines.")
    _refuse_unreachable(address)
    try:
        _init(address=address)
        yield
    finally:
        ray.shutdown()


def _refuse_unreachable(address: str) -> None:
    """Raise `RotaError` if nothing listens at `address`. Ray itself would keep trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise RotaError(
            f"No Ray cluster answers at --ray_address {address} ({error}). Give HOST:PORT or auto."
        ) from None


def _init(**options: Any) -> None:
    """Call `ray.init`, but keep our SIGTERM handler and report a failure as a `RotaError`."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(logging_level=logging.ERROR, **options)
    except Exception as error:  # Ray's errors have no common base class
        raise RotaError(f"Ray did not start: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's handler would exit in the middle of saving a round


def _without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a local instance may inherit."""

    def matches(name: str, patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    return {
        name: value for name, value in environment.items() if matches(name, _PASSED_ON) and not matches(name, _SECRET)
    }


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Replace the whole of `os.environ` with `variables` for the block."""

    def set_environment(wanted: Mapping[str, str]) -> None:
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)

    before = dict(os.environ)
    set_environment(variables)
    try:
        yield
    finally:
        set_environment(before)


def _token_file(home: Path) -> str:
    """Write Ray's authentication token to a private file, and return the file's path.

    A token is needed because other users of the machine can reach its loopback ports too. All instances use the same
    one, because Ray reads only one token in the life of a process.
    """
    (home / "token").touch(0o600)
    (home / "token").write_text(_TOKEN)
    return str(home / "token")


def _short_temp() -> str | None:
    """Return "/tmp" if the default temporary folder's path is too long for Ray, and otherwise None for the default.

    Ray's socket paths add about 70 characters to it, and a socket's path may have at most 107.
    """
    return None if len(tempfile.gettempdir()) <= 20 else "/tmp"
