"""Read Parquet files. This needs pyarrow, which the `parquet` extra installs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rota.config.compression import check_expansion
from rota.errors import RotaError
from rota.extras import missing_extra

PARQUET_MAGIC = b"PAR1"
_MAX_RATIO = 1000  # above gzip's, since a column that repeats one system prompt takes almost no space


def parquet_records(data: bytes, path: Path) -> Iterator[tuple[Any, str]]:
    """Yield each row of the Parquet content `data`, with its file and row number."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra(f"Reading the Parquet file {path}", "parquet") from None
    try:
        _check_size(data, path)
        batches = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(batch_size=256)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield row, f"{path}, row {number}"
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise RotaError(f"{path} is not a whole Parquet file ({error}). Copy or download it again.") from None


def _check_size(data: bytes, path: Path) -> None:
    """Refuse a file that expands too much, before any row is kept."""
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
    size = 0
    for batch in file.iter_batches(batch_size=64):
        size += batch.nbytes
        check_expansion(path, len(data), size, file.metadata.num_rows, _MAX_RATIO)
