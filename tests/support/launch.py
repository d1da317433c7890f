"""Starting and inspecting real processes, with all their traffic on loopback."""

import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PPO_TRAIN = ROOT / "ppo_train.py"
NO_DNS = {"RES_OPTIONS": "attempts:0"}  # PyTorch's TCP store asks the name server about its peers, even on loopback
# oneDNN needs a millisecond to compile each new shape, and the tests meet the same tiny shapes again and again.
# Only pytest's own processes get these larger caches. Their children have Rota's limits, as a user's run does.
ONEDNN_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "4096", "LRU_CACHE_CAPACITY": "4096"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def child_environment(env=None):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    inherited = {name: value for name, value in os.environ.items() if name not in ONEDNN_CACHES}
    environment = {**inherited, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", **NO_DNS, **(env or {})}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return environment


@contextlib.contextmanager
def started(*words, ranks=None, fork=False, env=None):
    """Run Python with these arguments during the block. With `ranks`, it runs under torchrun.

    With `fork`, the ranks of a script start sooner. Leave it out to test how ranks start, fail or end.
    """
    can_fork = fork and not torch.cuda.is_available()  # a fork cannot use CUDA if its parent has
    torchrun = "tests.support.forking_torchrun" if can_fork else "torch.distributed.run"
    launcher = ["-m", torchrun, f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1"]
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


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def descendants(pid):
    """Return the ids of a process and of all its descendants."""
    children = [child for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]
    return [pid, *(found for child in children for found in descendants(int(child)))]


def network_addresses(pids):
    """Return the addresses at both ends of the processes' TCP and UDP sockets. A listener has only its own."""
    inodes = set()
    addresses = []
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").glob("*")):
        with contextlib.suppress(OSError):
            inodes.add(str(link.readlink()))
    for table in Path("/proc/net").glob("[tu][cd]p*"):
        for row in (line.split() for line in table.read_text().splitlines()[1:]):
            ends = [end for end in row[1:3] if not end.endswith(":0000")] if f"socket:[{row[9]}]" in inodes else []
            for packed in (bytes.fromhex(end.partition(":")[0]) for end in ends):
                address = ipaddress.ip_address(b"".join(packed[at : at + 4][::-1] for at in range(0, len(packed), 4)))
                addresses.append(getattr(address, "ipv4_mapped", None) or address)
    return addresses
