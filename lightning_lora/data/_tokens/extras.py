"""The columns whose values an objective asks for, beside a row's tokens."""

import json
from numbers import Real

from lightning_lora._chat.values import BadRowError
from lightning_lora._context import ExampleNeeds
from lightning_lora._system.types import Json
from lightning_lora.data._readers.streams import as_json


def take_extras(row: object, needs: ExampleNeeds) -> tuple[object, Json]:
    """The row without those columns, which then have no part in finding its format, and their values."""
    names = (*needs.columns, *needs.token_columns)
    if not names or isinstance(row, BadRowError):
        return row, {}
    fields = row if isinstance(row, dict) else {}
    for name in names:
        if fields.get(name) is None:
            raise BadRowError(f'the row has no "{name}", which the objective needs')
    extras = json.loads(json.dumps({name: fields[name] for name in names}, default=as_json))
    for name in needs.token_columns:
        values = extras[name]
        are_numbers = isinstance(values, list) and all(isinstance(value, Real) for value in values)
        if not are_numbers or len(values) != len(fields.get("input_ids", ())):
            raise BadRowError(f'"{name}" must have a number for each of the row\'s "input_ids"')
    return {name: value for name, value in fields.items() if name not in names}, extras


def cut_to(extras: Json, needs: ExampleNeeds, tokens: int) -> Json:
    return extras | {name: extras[name][:tokens] for name in needs.token_columns}
