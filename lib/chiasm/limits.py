"""The fixed limits on a request. docs/api.md lists them, with those that have a flag."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from chiasm.errors import InvalidRequestError
from chiasm.media import kind_of
from chiasm.v1.common_pb2 import Media

MAX_JSON_VALUES = 250_000
MAX_NESTING = 64
MAX_TEXT_CHARACTERS = 8_000_000  # in a whole body, media URLs aside
MAX_MESSAGES = 2048
MAX_PARTS = 4096  # in all messages together, tool calls included
MAX_CHOICES = 128
MAX_TOOLS = 256
MAX_SCHEMA_BYTES = 128 * 1024  # each schema, and the template's variables
MAX_REFERENCE_DEPTH = 1024  # of `$ref`s in a schema, each leading to the next
MAX_IMAGE_SIDE = 1_000_000  # in pixels; resizing takes memory for each row and column, however few pixels they have
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BIASED_TOKENS = 1024


def require_within(param: str, value: float, low: float, high: float, aspect: str = "") -> None:
    if not low <= value <= high:  # NaN fails too
        message = f"{aspect} {param} must be from {low} to {high}, and is {value}."
        raise InvalidRequestError(message.lstrip(), param=param)


def require_media_counts(media: Iterable[Media], limits: Mapping[str, int]) -> None:
    for kind, count in Counter(map(kind_of, media)).items():
        if not limits:
            raise InvalidRequestError(
                f"This model takes only text here, and the request has {kind} input.", param="messages"
            )
        if count > (limit := limits.get(kind, 0)):
            problem = f"The request has {count} {kind}{'s' * (count > 1)}, and the limit is {limit}"
            cause = "--limit-mm-per-prompt" if limit else "this model takes none, or --limit-mm-per-prompt allows none"
            raise InvalidRequestError(f"{problem} ({cause}).", param="messages")


def json_levels(value: object, param: str | None = None) -> list[list[Any]]:
    """A JSON value's keys and values, level by level. Refuses a value that is nested too deep."""
    levels: list[list[Any]] = [[value]]
    while containers := [node for node in levels[-1] if isinstance(node, dict | list)]:
        levels.append([*chain(*containers), *chain(*(node.values() for node in containers if isinstance(node, dict)))])
    if (depth := len(levels) - 1) > MAX_NESTING:
        message = f"{param or 'The body'} is nested {depth} levels deep, and the limit is {MAX_NESTING}."
        raise InvalidRequestError(message, param=param)
    return levels
