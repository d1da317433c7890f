"""Runs that are killed with SIGKILL at a chosen moment. Each is a fork, which spares it the seconds of importing.

A moment is the instant before a change to a file, or before a pass through a model.
"""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import torch._dynamo  # noqa: F401 (the first optimizer imports it, in every fork)
import transformers

from rota.cli.main import main
from rota.commands import train  # noqa: F401
from rota.model.native import NativeDecoder

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.truncate"}


def run_until(moment, words):
    """Run a command in a fork that is killed at this moment, or never for 0. Return whether it was killed."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), status
        return status != 0
    moments = count(1)
    forward = NativeDecoder.forward

    def tick():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_event(event, arguments):
        if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            tick()

    NativeDecoder.forward = lambda *arguments, **options: tick() or forward(*arguments, **options)
    sys.addaudithook(on_event)
    status = 1
    try:
        status = main(words)
    finally:
        sys.stderr.flush()
        os._exit(status)


def check_what_is_left(log_dir):
    """Assert that every saved adapter is complete, and that the newest is no older than the logged rounds."""
    for folder in (*log_dir.glob("*/epoch-*"), *log_dir.glob("*/latest")):
        names = {"adapter_config.json", "adapter_model.safetensors", "optimizer.safetensors", "rota.json"}
        assert names <= {file.name for file in folder.iterdir()}, folder
    metrics = log_dir / "metrics.jsonl"
    if logged := metrics.exists() and len(metrics.read_text().splitlines()):
        assert int((log_dir / "actor" / "latest").resolve().parent.name.removeprefix("round-")) >= logged


if __name__ == "__main__":
    root, stride, *words = sys.argv[1:]
    transformers.AutoTokenizer.from_pretrained(words[1])  # which imports much of transformers
    run_until(0, [*words, f"--log_dir={root}/unbroken"])
    for moment in count(int(stride), int(stride)):
        command = [*words, f"--log_dir={root}/killed-{moment}"]
        if not run_until(moment, command):
            break
        check_what_is_left(Path(root, f"killed-{moment}"))
        if run_until(1 + moment * 7 % 61, command):  # again, while it resumes
            check_what_is_left(Path(root, f"killed-{moment}"))
        run_until(0, command)
    print(json.dumps(moment))
