"""`rota report`: writes the HTML report on one run or on several, from their folders alone.

It takes no lock, so a run may still be in progress.
"""

import contextlib
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rota.checkpointing.state import SavedState
from rota.config.report import ReportConfig
from rota.data.tokenizer_loading import load_tokenizer
from rota.data.tokenizers import Tokenizer
from rota.errors import RotaError, explaining_paths
from rota.log import logger
from rota.monitoring.html import REPORT_FILE, render_comparison, render_report
from rota.monitoring.html.folder import read_settings
from rota.run_dir import atomic
from rota.run_dir.paths import LATEST, SETTINGS_FILE, STATE_DIR, saved_epochs

_COMPARISON_FILE = "comparison.html"
_END_OF_TITLE = " \u00b7 Rota</title>".encode()


def report(config: ReportConfig) -> None:
    logger.info(f"The report is in {write_report(config)}")


def write_report(config: ReportConfig) -> Path:
    """Write the page, and return its path."""
    log_dirs = list(map(Path, config.log_dir))
    with explaining_paths():
        settings = list(map(_settings_of_run, log_dirs))
        if len(log_dirs) > 1:
            page = Path(config.out or _COMPARISON_FILE)
            text = render_comparison(log_dirs)
        else:
            (log_dir,) = log_dirs
            page = Path(config.out or log_dir / REPORT_FILE)
            tokenizer = _find_tokenizer(log_dir, settings[0]) if (log_dir / "rollouts").is_dir() else None
            text = render_report(log_dir, tokenizer)
        if config.out or len(log_dirs) > 1:
            _check_replaceable(page)
    _write(page.resolve() if config.out else page, text)  # a link that the user names stays a link
    return page


def _check_replaceable(page: Path) -> None:
    if page.is_dir():
        raise RotaError(f"{page} is a folder. Give --out the name of a file, such as {page / _COMPARISON_FILE}.")
    if page.exists() and (not page.is_file() or (page.stat().st_size and _END_OF_TITLE not in page.read_bytes())):
        raise RotaError(f"{page} exists and is not one of Rota's reports, so it is not replaced. Give another --out.")


def _settings_of_run(log_dir: Path) -> dict[str, Any]:
    """Return the settings of the run in a folder, or raise if the folder holds no run that has a report."""
    if not log_dir.is_dir():
        raise RotaError(f"--log_dir {log_dir} is not a folder. Give the --log_dir of a run of `rota train`.")
    settings = read_settings(log_dir)
    if "save_dir" in settings:
        raise RotaError(
            f"{log_dir} holds a run of `rota sft`, `reward` or `dpo`, which have no page. See its metrics.jsonl."
        )
    if not {"actor_ckpt_dir", "clip_range"} <= settings.keys():
        raise RotaError(
            f"{log_dir} holds no run: it has no {SETTINGS_FILE} with a run's settings. "
            "Give the --log_dir of a run of `rota train`."
        )
    return settings


def _find_tokenizer(log_dir: Path, settings: Mapping[str, Any]) -> Tokenizer | None:
    """Return the run's tokenizer, or warn and return None if it cannot be found.

    The copies in the run's folder are tried first, because the paths in its settings may be from another machine.
    """
    state = SavedState(log_dir / STATE_DIR)
    candidates = [state.round_dir(number) / "actor" for number in reversed(state.rounds())]
    for save_dir in log_dir / "actor", Path(settings.get("actor_save_dir") or log_dir / "actor"):
        candidates.append(save_dir / LATEST)
        candidates += [folder for _, folder in sorted(saved_epochs(save_dir), reverse=True)]
    if settings.get("tokenizer_path"):
        candidates.append(Path(settings["tokenizer_path"]))
    for candidate in candidates:
        with contextlib.suppress(RotaError, OSError):  # a live run prunes its older rounds
            return load_tokenizer(candidate)
    logger.warning(f"No tokenizer was found in {log_dir} or at its --tokenizer_path, so the page shows token ids.")
    return None


def _write(page: Path, text: str) -> None:
    """Write the page atomically, through a temporary file with a unique name.

    `atomic.write` would use the same temporary name as a live run, which also deletes all such files when it starts.
    """
    draft = page.with_name(f".{page.name}.{uuid.uuid4().hex}")
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f"{text}\n", encoding="utf-8")
        atomic.rename(draft, page)
    except OSError as error:
        raise RotaError(
            f"{page} cannot be written: {error.strerror}. Check the disk's space and permissions."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
