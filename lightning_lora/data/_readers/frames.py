"""The rows of a table in memory: a DataFrame of pandas or Polars, or an Arrow table."""

from typing import Any

from lightning_lora._system.types import Json
from lightning_lora.data._readers.rows import without_nulls
from lightning_lora.errors import UserError


def is_frame(given: object) -> bool:
    return hasattr(given, "columns") and hasattr(given, "shape")


def frame_rows(frame: Any, name: str) -> list[Json]:
    """A missing value is None, and an array is a list. The index is no column."""
    if hasattr(frame, "to_dicts"):
        return [without_nulls(row) for row in frame.to_dicts()]  # type: ignore[misc]
    if hasattr(frame, "to_pylist"):
        return [without_nulls(row) for row in frame.to_pylist()]  # type: ignore[misc]
    names = [str(column) for column in frame.columns]
    if repeated := [column for column in names if names.count(column) > 1]:
        raise UserError(f'{name} has several columns called "{repeated[0]}". Rename or drop one.')
    columns = [_cells(frame.iloc[:, place]) for place in range(len(names))]
    return [dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _cells(column: Any) -> list[object]:
    if column.dtype.kind == "f" and column.hasnans:  # pandas makes whole numbers floats once one is missing
        column = column.convert_dtypes()
    return [None if is_missing else _plain(cell) for cell, is_missing in zip(column, column.isna(), strict=True)]


def _plain(cell: object, *, is_nested: bool = False) -> object:
    """Arrays come from Arrow, which also pads each object in them with null for its siblings' keys."""
    if hasattr(cell, "tolist"):
        return _plain(cell.tolist(), is_nested=True)
    if isinstance(cell, list | tuple):
        return [_plain(item, is_nested=is_nested) for item in cell]
    if isinstance(cell, dict):
        kept = {key: item for key, item in cell.items() if item is not None or not is_nested}
        return {key: _plain(item, is_nested=is_nested) for key, item in kept.items()}
    return cell.isoformat() if hasattr(cell, "isoformat") else cell
