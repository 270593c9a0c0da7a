"""What a reader yields and raises, and the rows of Arrow and Parquet."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from lightning_lora._chat.values import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_LONG, within_limits
from lightning_lora._system.types import Json

_MAX_EXPANSION = 200
_ANY_EXPANSION = 32_000_000  # bytes to which any file may unpack


class UnreadableError(Exception):
    """Nothing from `line` on can be read, so skipping rows would not help."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class RawRow(NamedTuple):
    number: int  # its line, or its index where the source has no lines
    value: object  # its fields, a TextChunk, or the BadRowError that says why it could not be read


def refuse_expansion(packed: int, unpacked: int) -> None:
    """The sizes are in bytes."""
    if unpacked > max(_ANY_EXPANSION, _MAX_EXPANSION * packed):
        raise UnreadableError(
            f"it unpacks to more than the limit of {_MAX_EXPANSION} times its size. "
            "If that is as it should be, unpack it, or save a workbook as CSV"
        )


def without_nulls(value: object, depth: int = 0) -> object:
    """Arrow pads each nested object with null for its siblings' keys, which must not reach a tool call."""
    if depth > MAX_DEPTH:
        return value
    if isinstance(value, dict):
        return {key: without_nulls(item, depth + 1) for key, item in value.items() if item is not None or depth == 0}
    if isinstance(value, list):
        return [without_nulls(item, depth + 1) for item in value]
    return value


def with_class_names(row: Json, names: Mapping[str, Sequence[str]]) -> Json:
    """`names` are by column. `datasets` stores an image's class as a number, and -1 for none."""
    numbers = {column: row[column] for column in names if isinstance(row.get(column), int)}
    return row | {column: names[column][at] if 0 <= at < len(names[column]) else None for column, at in numbers.items()}


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Those that `datasets` has left in a file with images."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        has_images = '"_type": "Image"' in json.dumps(features)
        return {column: list(kind["names"]) for column, kind in features.items() if has_images and "names" in kind}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def read_arrow(stream: IO[bytes]) -> Iterator[RawRow]:
    """Both of Arrow's IPC forms: the file, also called Feather, and the stream that `datasets` writes."""
    import pyarrow.ipc  # slow to import

    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    try:
        reader = pyarrow.ipc.open_file(stream) if is_file else pyarrow.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        slices = (batch.slice(start, 64) for batch in batches for start in range(0, len(batch), 64))
        rows = (row for batch in slices for row in batch.to_pylist(maps_as_pydicts="strict"))
        names = _class_names(reader.schema)
        for number, row in enumerate(rows, 1):
            yield RawRow(number, within_limits(without_nulls(with_class_names(row, names))))
    except (pyarrow.ArrowException, KeyError) as error:
        raise UnreadableError(f"it is a damaged Arrow file: {error}") from None


def read_parquet(stream: IO[bytes]) -> Iterator[RawRow]:
    import pyarrow.parquet  # slow to import

    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):  # 4 bytes a character
                raise UnreadableError(TOO_LONG.replace("the row", "a row"))
        batches = table.iter_batches(batch_size=64, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        names = _class_names(table.schema_arrow)
        for number, row in enumerate(rows, 1):
            yield RawRow(number, within_limits(without_nulls(with_class_names(row, names))))
    except (pyarrow.ArrowException, KeyError) as error:
        raise UnreadableError(f"it is damaged Parquet: {error}") from None
