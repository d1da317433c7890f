"""Real processes, with all their traffic on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PPO_TRAIN = ROOT / "ppo_train.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def child_environment(env=None):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", **(env or {})}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return environment


@contextlib.contextmanager
def started(*words, ranks=None, env=None):
    """With `ranks`, under torchrun."""
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1"]
    command = [sys.executable, *([*launcher, f"--master_port={free_port()}"] if ranks else []), *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=child_environment(env), **pipes) as child:
        try:
            yield child
        finally:
            child.terminate()


def run_python(*words, timeout=240, **options):
    with started(*words, **options) as child:
        stdout, stderr = child.communicate(timeout=timeout)
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)


def succeed(*words, **options):
    finished = run_python(*words, **options)
    assert finished.returncode == 0, finished.stderr[-4000:]
    return finished
