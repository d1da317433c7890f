"""The config of `rota report`."""

from typing import Annotated, Any

from pydantic import PlainValidator

from rota.config.flags import Flags, Section
from rota.config.values import PathText, listed_paths

_MAX_RUNS = 16  # a chart has eight colours, each solid and dashed


def _folders(value: Any) -> tuple[str, ...]:
    """Return the folders that --log_dir names. Commas separate them, unless one folder has the whole name."""
    items = value if isinstance(value, list | tuple) else [value]
    folders = [folder for item in items for folder in listed_paths(item)]
    if not 0 < len(folders) <= _MAX_RUNS:
        raise ValueError(f"should name between 1 and {_MAX_RUNS} folders")
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise ValueError("should name each run only once")
    return tuple(map(str, folders))


class ReportConfig(Flags):
    """Every flag of `rota report`."""

    log_dir: Annotated[tuple[str, ...], PlainValidator(_folders)] = Section.OUTPUT.flag(
        ...,
        "The --log_dir of a run of `rota train`, which may still be running. To compare several runs, separate their "
        "folders with commas. The first is then the baseline.",
        repeatable=True,
    )
    out: PathText | None = Section.OUTPUT.flag(
        None, "The HTML file to write. Default: report.html in the run's folder, or comparison.html for several runs."
    )
