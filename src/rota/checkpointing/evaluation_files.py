"""The files that `rota evaluate` writes. None of them replaces the results of another evaluation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

from rota.config.iterables import with_missing_values
from rota.data.records import Record
from rota.rollout.evaluation import Evaluation
from rota.rollout.pass_rates import DIFFICULTIES, Difficulty, difficulty
from rota.run_dir import atomic


@dataclass(frozen=True)
class EvaluationFiles:
    """The files of one model's evaluation. Their names share a `tag`, which is its accuracy or its mean reward."""

    folder: Path
    tag: str

    @classmethod
    def write(cls, folder: Path, model: str, evaluation: Evaluation, settings: dict[str, Any]) -> Self:
        """Write the results and their summary. If other results have their tag, it gets a number, as in 0.5-2."""
        summary = evaluation.summary
        score = summary.get("accuracy", summary.get("reward_mean"))
        stem = "ungraded" if score is None else f"{'' if 'accuracy' in summary else 'reward-'}{round(score, 4)}"
        results = [
            {**result, "index": index, "model": model}
            for index, group in enumerate(evaluation.groups)
            for result in group
        ]
        candidates = (cls(folder, stem if number == 1 else f"{stem}-{number}") for number in count(1))
        files = next(files for files in candidates if files._is_free_for(results))
        atomic.write_json(files.results, results)
        named = {"model": model, **summary, "results_file": files.results.name, "settings": settings}
        atomic.write_json(files.summary, named)
        return files

    @property
    def results(self) -> Path:
        return self.folder / f"results-{self.tag}.json"

    @property
    def summary(self) -> Path:
        return self.folder / f"summary-{self.tag}.json"

    def prompts(self, kind: Difficulty) -> Path:
        return self.folder / f"{kind}-{self.tag}.jsonl"

    def write_prompts(self, records: Sequence[Record], evaluation: Evaluation) -> None:
        """Sort the records, as the user wrote them, into a training file for each difficulty."""
        found = list(zip(records, map(difficulty, evaluation.groups), strict=True))
        for kind in DIFFICULTIES:
            fields = (with_missing_values(record.fields) for record, of_record in found if of_record == kind)
            # A Parquet file or a data set may hold values that JSON lacks, such as dates.
            atomic.write_lines(self.prompts(kind), (json.dumps(f, ensure_ascii=False, default=str) for f in fields))

    def write_comparison(self, baseline: Self, content: dict[str, Any]) -> Path:
        path = self.folder / f"comparison-{self.tag}-against-{baseline.tag}.json"
        atomic.write_json(path, content)
        return path

    def _is_free_for(self, results: list[dict[str, Any]]) -> bool:
        try:
            return json.loads(self.results.read_bytes()) == results
        except FileNotFoundError:
            return True
        except (OSError, ValueError):
            return False
