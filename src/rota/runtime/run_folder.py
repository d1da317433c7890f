"""The files of a run. The first rank writes them, each whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

from rota.config.text import read_json_object
from rota.config.train import TrainConfig
from rota.errors import RotaError, first_few
from rota.parallel.mesh import Mesh

METRICS_FILE = "metrics.jsonl"
EVALUATIONS_FILE = "evaluations.jsonl"
SETTINGS_FILE = "config.json"
_OUTPUTS = (SETTINGS_FILE, EVALUATIONS_FILE, "results-epoch-*.json", "buffer_*.bin", "rollouts")


@dataclass(frozen=True)
class RunPaths:
    log_dir: Path
    actor_save_dir: Path
    critic_save_dir: Path

    def check_unused(self, epochs: int) -> None:
        """A run never overwrites what another has trained."""
        if self.actor_save_dir.resolve() == self.critic_save_dir.resolve():
            raise RotaError(
                f"The actor and the critic would both be saved in {self.actor_save_dir}. Give each its own folder."
            )
        if (self.log_dir / METRICS_FILE).exists():
            raise RotaError(f"{self.log_dir} already holds a run. Choose another --log_dir, or remove that one.")
        found = [path.name for pattern in _OUTPUTS for path in self.log_dir.glob(pattern)]
        if found and not _is_settings_of_a_run(self.log_dir / SETTINGS_FILE):
            raise RotaError(
                f"{self.log_dir} holds {first_few(found)}, which Rota did not write. Choose another --log_dir."
            )
        for flag, folder in vars(self).items():
            existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
            if not existing.is_dir() or not os.access(existing, os.W_OK):
                raise RotaError(f"--{flag} {folder} cannot be made: {existing} is not a folder that you can write to.")
            taken = [path for epoch in range(1, epochs + 1) if (path := epoch_dir(folder, epoch)).exists()]
            if taken and flag != "log_dir":
                raise RotaError(f"{taken[0]} already exists. Choose another --{flag}, or move it away.")


def _is_settings_of_a_run(path: Path) -> bool:
    return path.is_file() and read_json_object(path).keys() == TrainConfig.model_fields.keys()


def epoch_dir(save_dir: Path, epoch: int) -> Path:
    return save_dir / f"epoch-{epoch}"


class RunFolder:
    """All ranks make the same calls, so that all learn of a failed write."""

    def __init__(self, log_dir: Path, mesh: Mesh) -> None:
        self._log_dir, self._mesh = log_dir, mesh

    def start(self, settings: Mapping[str, Any]) -> None:
        def forget_false_start() -> None:
            """A run that failed before its first round ended may have evaluated."""
            for path in (*self._log_dir.glob("results-epoch-0-*.json"), self._log_dir / EVALUATIONS_FILE):
                path.unlink(missing_ok=True)

        self._on_lead(self._log_dir, forget_false_start)
        self.write_json(SETTINGS_FILE, settings)

    def write_json(self, name: str, content: Any) -> Path:
        return self._write_text(name, [json.dumps(content, indent=2, ensure_ascii=False)])

    def write_json_lines(self, name: str, records: Iterable[Mapping[str, Any]]) -> Path:
        return self._write_text(name, (json.dumps(record, ensure_ascii=False) for record in records))

    def append(self, name: str, record: Mapping[str, Any]) -> None:
        def append_line() -> None:
            with (self._log_dir / name).open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")

        self._on_lead(self._log_dir / name, append_line)

    def write(self, path: Path, fill: Callable[[Path], object]) -> Path:
        """`fill` makes a file or a folder at the path that it is given, which then gets its name in one step."""

        def fill_and_rename() -> None:
            draft = path.with_name(f".{path.name}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            fill(draft)
            draft.replace(path)

        self._on_lead(path, fill_and_rename)
        return path

    def _write_text(self, name: str, lines: Iterable[str]) -> Path:
        def fill(draft: Path) -> None:
            # A lone surrogate in a label comes out as its JSON escape.
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in lines)

        return self.write(self._log_dir / name, fill)

    def _on_lead(self, path: Path, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except (OSError, safetensors.SafetensorError) as error:
                raise RotaError(
                    f"{path} cannot be written: {error}. Check the disk's space and permissions."
                ) from error

        self._mesh.on_lead(guarded)
