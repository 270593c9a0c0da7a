"""Rows of Parquet."""

from collections.abc import Iterator
from typing import IO

from lightning_lora._chat.values import MAX_ROW_CHARACTERS, TOO_LONG, within_limits
from lightning_lora.data._readers.rows import RawRow, UnreadableError, without_nulls


def read_parquet(stream: IO[bytes]) -> Iterator[RawRow]:
    import pyarrow.parquet  # slow to import

    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):  # 4 bytes a character
                raise UnreadableError(TOO_LONG.replace("the row", "a row"))
        batches = table.iter_batches(batch_size=64, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, 1):
            yield RawRow(number, within_limits(without_nulls(row)))
    except (pyarrow.ArrowException, KeyError) as error:
        raise UnreadableError(f"it is damaged Parquet: {error}") from None
