"""Between settings classes and command lines, in both directions."""

import argparse
import os
import re
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from chiasm.errors import StartupError
from chiasm.settings import API_KEY_VARIABLE, Settings, flag_for, to_flags

_Settings = TypeVar("_Settings", bound=Settings)


def describe(field: FieldInfo) -> str:
    choices = f" One of {', '.join(get_args(field.annotation))}." if get_origin(field.annotation) is Literal else ""
    default = ", ".join(field.default) if isinstance(field.default, list) else field.default
    shown = "" if field.is_required() or default in (None, "", {}) or default is False else f" Default: {default}."
    return f"{field.description}{choices}{shown}"


def add_flags(parser: argparse.ArgumentParser, kind: type[Settings], positional: str | None) -> None:
    """The `positional` setting may also be given without its flag."""
    if positional:
        parser.add_argument("positional", nargs="?", metavar=positional.upper(), help=f"As {flag_for(positional)}.")
    for name, field in kind.model_fields.items():
        how: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if field.annotation is bool:
            how = {"action": "store_true"}
        elif get_origin(field.annotation) is list:
            # Several values after one flag, as in vLLM, unless they would swallow the question.
            greedy = positional != "question"
            how |= {"action": "extend", "nargs": "+"} if greedy else {"action": "append"}
        parser.add_argument(flag_for(name), default=argparse.SUPPRESS, help=describe(field).replace("%", "%%"), **how)


def read_flags(arguments: argparse.Namespace, kind: type[_Settings], positional: str | None) -> _Settings:
    given = {name: value for name, value in vars(arguments).items() if name in kind.model_fields}
    value = getattr(arguments, "positional", None)
    if positional and value is not None and given.setdefault(positional, value) != value:
        raise StartupError(f"The {positional} is given twice: {value!r} and {given[positional]!r}.")
    if positional == "model" and "model" not in given:
        _refuse_swallowed_model(given)
    if "api_key" in kind.model_fields and API_KEY_VARIABLE in os.environ:
        keys = os.environ[API_KEY_VARIABLE].split() or [""]  # set but empty must not mean "no keys"
        given.setdefault("api_key", keys if get_origin(kind.model_fields["api_key"].annotation) is list else keys[0])
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise StartupError(f"{problem}.") from error
        name = str(first["loc"][0])
        if first["type"] == "missing":
            raise StartupError(f"The {name} is missing.") from error
        shown = "used" if name == "api_key" else repr(given[name])
        raise StartupError(f"{flag_for(name)} cannot be {shown}: {problem}.") from error


def _refuse_swallowed_model(given: dict[str, Any]) -> None:
    """Or the default model would be served in its place."""
    for name, values in given.items():
        if (
            isinstance(values, list)
            and len(values) > 1
            and (re.fullmatch(r"[\w.-]+/[\w.-]+", values[-1]) or Path(values[-1]).is_dir())
        ):
            raise StartupError(f"{flag_for(name)} takes every word after it. Put the model first, or use --model.")


def command_line(settings: Settings) -> list[str]:
    """A command line that `read_flags` turns back into the same settings. Keys go in the environment instead."""
    return to_flags(settings.model_dump(exclude_defaults=True, exclude={"api_key"}))
