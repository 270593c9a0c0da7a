"""A command's flags, from its function's signature and docstring."""

import argparse
import inspect
from collections import abc
from collections.abc import Callable, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import docstring_parser
import yaml

from lightning_lora.cli._parser import COMMANDS, Parser
from lightning_lora.commands._options import SEVERAL


def parser_for(function: Callable[..., object], *, has_json: bool = True) -> Parser:
    """The first parameter is positional. One that takes only a function has no flag."""
    name = function.__name__
    parser = Parser(f"lightning-lora {name}", description=COMMANDS[name], allow_abbrev=False)
    hints = get_type_hints(function, include_extras=True)
    described = docstring_parser.parse(function.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE).params
    helps = {one.arg_name: (one.description or "").replace("%", "%%") for one in described}
    first, *others = inspect.signature(function).parameters.values()
    nargs = "+" if first.kind is first.VAR_POSITIONAL else None
    parser.add_argument(first.name, nargs=nargs, metavar=first.name.upper(), help=helps[first.name])
    for parameter in others:
        kinds = list(_kinds(hints[parameter.name]))
        if all(get_origin(kind) is abc.Callable for kind in kinds):
            continue
        options = _reading(kinds, parameter.default)
        text = helps[parameter.name]
        if parameter.default is parameter.empty:
            options["required"] = True
        else:
            options["default"] = parameter.default
            text += f" Default: {'yes' if parameter.default is True else parameter.default}." * bool(parameter.default)
        parser.add_argument(f"--{parameter.name}", help=text, **options)
    if has_json:
        parser.add_argument("--json", action="store_true", help="Print JSON, and nothing else.")
    return parser


def _kinds(hint: object) -> Iterator[object]:
    """The members of a union, without None, and any marks on it."""
    if get_origin(hint) is Annotated:
        yield from get_args(hint)[1:]
        yield from _kinds(get_args(hint)[0])
    elif get_origin(hint) in (Union, UnionType):
        for member in get_args(hint):
            yield from _kinds(member)
    elif hint is not NoneType:
        yield hint


def _reading(kinds: list[object], default: object) -> dict[str, Any]:
    """argparse's options for a flag of these types."""
    if SEVERAL in kinds:
        return {"nargs": "+", "action": "extend"}
    if str in kinds:
        return {}
    (kind,) = kinds
    if kind is bool:
        return {"action": "store_true" if default is False else argparse.BooleanOptionalAction}
    if kind == abc.Mapping[str, float]:
        return {"nargs": "+", "action": "extend", "type": _name_and_number, "metavar": "NAME=VALUE"}
    return {"type": _mapping if get_origin(kind) is abc.Mapping else kind}


def _mapping(text: str) -> object:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError('give a mapping, as in "{prompt: question, response: answer}"') from None


def _name_and_number(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a metric and a number, as in exact_match=0.9, not {text!r}")
