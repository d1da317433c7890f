"""Rota against TRL, one after the other: GRPO against today's TRL, and PPO against the last TRL that has it."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workloads import (
    GRPO,
    MODEL,
    REFERENCE,
    measure,
    print_header,
    print_row,
    questions,
    uneven_lengths,
    with_fresh_head,
)

ROOT = Path(__file__).parents[2]
COLUMNS = ("Generate, s", "Score, s", "Train, s", "Round, s", "Tokens/s", "Peak, MB", "Product rate")
# The settings of TRL's that are tried for each workload. Rota is compared with the fastest. Larger
# micro-batches are slower on a CPU.
TRL_SETTINGS = {
    "GRPO in fp32": [{"micro_batch": 2}, {"micro_batch": 4}],
    "GRPO in bf16": [{"micro_batch": 4}, {"micro_batch": 2, "autocast": True}, {"micro_batch": 4, "autocast": True}],
}
TRL_PPO_SETTINGS = {"rollout_batch": 32, "micro_batch": 4}
Result = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """Runs each round in a process of its own, and prints its row of a table."""

    train_file: str
    folder: Path
    venvs: Path
    quick: bool

    def grpo(self, dtype: str) -> None:
        """Time the GRPO workload, and the same round as PPO with a shared critic, in turn with each of TRL's."""
        workload = f"GRPO in {dtype}"
        flags = GRPO | {"actor_ckpt_dir": MODEL, "train_file": questions(self.train_file, 4), "dtype": dtype}
        print_header(workload, *COLUMNS)
        ours, shared, theirs = [], [], []
        for settings in TRL_SETTINGS[workload][: 1 if self.quick else None]:
            ours.append(self._rota("Rota", {"flags": flags, "rounds": 2}))
            as_ppo = flags | {"algorithm": "ppo", "critic": "shared"}
            shared.append(self._rota("Rota, PPO with --critic shared", {"flags": as_ppo, "rounds": 2}))
            job = {"dtype": {"fp32": "float32", "bf16": "bfloat16"}[dtype]}
            theirs.append(self._trl("1.21.0", "trl_grpo_round.py", job, settings, ours[-1]))
        summarise(ours, theirs)
        cost = median_seconds(shared) / median_seconds(ours)
        print(f"PPO with a shared critic costs {cost:.2f} times as much as GRPO.", flush=True)

    def ppo(self) -> None:
        flags = REFERENCE | {
            "actor_ckpt_dir": MODEL,
            "reward_model_ckpt_dir": with_fresh_head(MODEL, self.folder / "classifier"),  # and so the critic too
            "train_file": questions(self.train_file, 32),
        }
        jobs = {"PPO": {"flags": flags}}
        if not self.quick:
            jobs["Uneven PPO"] = {"flags": flags | {"max_new_tokens": 256}, "lengths": uneven_lengths(32)}
        for workload, job in jobs.items():
            print_header(workload, *COLUMNS)
            ours = self._rota("Rota", job)
            summarise([ours], [self._trl("1.12.0", "trl_ppo_round.py", {}, TRL_PPO_SETTINGS, ours)])

    def _rota(self, name: str, job: dict[str, Any]) -> Result:
        result = measure("rota_round.py", job, self.folder)
        report(name, result, result)
        return result

    def _trl(self, version: str, script: str, job: dict[str, Any], settings: dict[str, Any], ours: Result) -> Result:
        same_work = {"model": MODEL, "prompt_ids": ours["prompt_ids"], "lengths": ours["lengths"]}
        result = measure(script, job | same_work | settings, self.folder, self._trl_python(version))
        report(f"TRL {version}, {', '.join(f'{name} {value}' for name, value in settings.items())}", result, ours)
        return result

    def _trl_python(self, version: str) -> str:
        """Return the Python of an environment for TRL, which has the same torch and transformers as Rota's."""
        venv = self.venvs / version
        if not (venv / "bin" / "trl").exists():
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            install = [venv / "bin" / "pip", "install", "-q", "-c", ROOT / "constraints.txt"]
            subprocess.run([*install, f"trl=={version}", "peft"], check=True)
        return str(venv / "bin" / "python")


def report(name: str, result: Result, ours: Result) -> None:
    seconds = result["seconds"]
    print_row(
        name,
        *(f"{seconds[phase]:.1f}" for phase in ("generate", "score", "train", "total")),
        round(ours["tokens"] / seconds["total"]),
        round(result["peak_mb"]),
        f"{ours['flops'] / seconds['total'] / ours['matmul_rate']:.0%}",
    )


def median_seconds(results: list[Result]) -> float:
    return statistics.median(result["seconds"]["total"] for result in results)


def summarise(ours: list[Result], theirs: list[Result]) -> None:
    """Compare Rota's median round with TRL's fastest."""
    best = min(theirs, key=lambda result: result["seconds"]["total"])
    first = ours[0]
    print(
        f"\n{first['tokens']} tokens, {sum(first['lengths'])} of them in responses, and {first['flops'] / 1e12:.2f} "
        f"TFLOP; products reach {first['matmul_rate'] / 1e9:.0f} GFLOP/s. Against TRL's fastest setting, the round is "
        f"{best['seconds']['total'] / median_seconds(ours):.2f} times as fast, in "
        f"{max(result['peak_mb'] for result in ours) / best['peak_mb']:.1%} of the memory.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file", help="GSM8K's train.jsonl")
    parser.add_argument(
        "--trl_venvs", type=Path, default=ROOT / ".venv-trl", help="Where TRL's versions are installed."
    )
    parser.add_argument("--only", choices=["fp32", "bf16", "ppo"], help="Run GRPO in this dtype alone, or PPO alone.")
    parser.add_argument("--quick", action="store_true", help="Try one setting of TRL's, and no uneven lengths.")
    arguments = parser.parse_args()
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    with tempfile.TemporaryDirectory() as name:
        comparison = Comparison(arguments.train_file, Path(name), arguments.trl_venvs, arguments.quick)
        for part in [arguments.only] if arguments.only else ["fp32", "bf16", "ppo"]:
            if part == "ppo":
                comparison.ppo()
            elif part == "fp32" or has_bf16 or arguments.only:
                comparison.grpo(part)
            else:
                print("\nThis CPU has no instructions for bf16, so that workload is left out.")


if __name__ == "__main__":
    main()
