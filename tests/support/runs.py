"""Reading and comparing the files of runs."""

import json

import torch
from safetensors.torch import load_file

from tests.support.checkpoints import read_lines


def rollouts(log_dir, number=1):
    return read_lines(log_dir / "rollouts" / f"round-{number:05}.jsonl")


def assert_same_answers(results_file, result):
    """Assert that `rota evaluate` wrote the answers of the run's last evaluation, and named the run's actor."""
    answers = json.loads((result.log_dir / result.evaluations[-1]["results_file"]).read_text())
    assert json.loads(results_file.read_text()) == [
        answer | {"passed": answer["correct"], "index": index, "model": str(result.actor_dir)}
        for index, answer in enumerate(answers)
    ]


def all_responses(log_dir):
    return [row["response_ids"] for file in sorted((log_dir / "rollouts").iterdir()) for row in read_lines(file)]


def buffer(log_dir, epoch=0):
    return torch.load(log_dir / f"buffer_{epoch}.bin", weights_only=False)


def flat_adapter(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensors[key].flatten() for key in sorted(tensors)])


def assert_same_training(folder, expected_folder, start_folder, tolerance=0.01):
    """Assert that two adapters differ by at most `tolerance` times the distance that training moved one."""
    adapter, expected, start = map(flat_adapter, (folder, expected_folder, start_folder))
    movement = (expected - start).norm()
    assert movement > 0
    assert (adapter - expected).norm() <= tolerance * movement


def files_of(folder):
    """Return the bytes of every file in a folder by its relative path, except for the lock file."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".rota-lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def assert_identical_runs(actual, expected):
    """Assert that two runs' folders are equal bit for bit, except for the metrics of time and memory."""
    ours, theirs = files_of(actual), files_of(expected)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        if name.endswith(".safetensors") or name.startswith(("rollouts", "results", "evaluations")):
            assert ours[name] == theirs[name], f"{actual}/{name}"
        elif name.startswith("buffer"):
            first, second = (torch.load(run / name, weights_only=False) for run in (actual, expected))
            assert all((first[key] == second[key]).all() for key in second)
    first, second = (
        [line | {"seconds": 0, "peak_memory_mb": 0, "phase_memory_mb": 0} for line in read_lines(run / "metrics.jsonl")]
        for run in (actual, expected)
    )
    assert first == second
