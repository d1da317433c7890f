"""Real processes, with all their traffic on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PPO_TRAIN = ROOT / "ppo_train.py"


def run_python(*words, ranks=None, env=None, timeout=240):
    """With `ranks`, under torchrun."""
    launcher = []
    if ranks:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
        launcher += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", **(env or {})}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *launcher, *map(str, words)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            child.terminate()  # killed outright, torchrun would leave its workers running
            raise
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


def succeed(*words, **options):
    finished = run_python(*words, **options)
    assert finished.returncode == 0, finished.stderr[-4000:]
    return finished
