"""From a body's bytes to a checked request."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar, Self

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from chiasm.errors import InvalidRequestError
from chiasm.limits import MAX_JSON_VALUES, MAX_NESTING, MAX_TEXT_CHARACTERS, json_levels
from chiasm_gateway.http.unknown_fields import (
    MAX_KEY_CHARACTERS,
    MAX_UNKNOWN_KEYS,
    Unsupported,
    is_empty,
    is_label,
    near_miss,
)
from chiasm_gateway.media.data_urls import cut_out_long_urls

_UNION_TAGS = {
    "text_part",
    "image_url_part",
    "video_url_part",
}  # steps in pydantic's locations that are no part of the request


class Shape(BaseModel):
    """An object in a request. Its pydantic extras are the unknown keys that are ignored."""

    model_config = ConfigDict(strict=True, extra="allow")

    labels: ClassVar[set[str]] = set()  # accepted here with no effect, beside those that are at any level
    unsupported: ClassVar[dict[str, Unsupported]] = {}
    may_be_empty: ClassVar[set[str]] = set()  # optional fields in which an empty value is not the same as none

    @model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, value: Any, info: ValidationInfo) -> Any:
        """Keeps the fields that are given and the unknown keys, drops labels, and refuses the rest."""
        if not isinstance(value, dict):
            return value
        fields, kept = _field_names(cls), {}
        for key, item in value.items():
            if key in fields:
                if not cls._is_absent(fields[key], item):
                    kept[key] = item
            elif is_empty(item) or is_label(key) or key in cls.labels:
                continue
            elif key not in cls.unsupported:
                cls._check_unknown(key, seen=set() if info.context is None else info.context)
                kept[key] = None
            elif item not in cls.unsupported[key].neutral:
                raise _refusal(key, cls.unsupported[key].remedy)
        return kept

    @classmethod
    def _is_absent(cls, name: str, item: Any) -> bool:
        if item is None:
            return True
        return is_empty(item) and name not in cls.may_be_empty and not cls.model_fields[name].is_required()

    @classmethod
    def _check_unknown(cls, key: str, seen: set[tuple[type, str]]) -> None:
        if (cls, key) in seen:
            return
        if len(seen) == MAX_UNKNOWN_KEYS:
            raise _refusal(key, f"A request may have up to {MAX_UNKNOWN_KEYS} different unknown keys.")
        if field := near_miss(key, _field_names(cls)):
            raise _refusal(key, f"Did you mean {field}?")
        seen.add((cls, key))

    @classmethod
    def parse(cls, body: bytes) -> Self:
        body, long_urls = cut_out_long_urls(body)
        value = _read_json(body)
        nodes = [node for level in json_levels(value) for node in level]
        characters = sum(len(long_urls.get(node, node)) for node in nodes if isinstance(node, str))
        for node in nodes if long_urls else ():
            if isinstance(node, dict):
                node.update({key: long_urls.get(item, item) for key, item in node.items() if isinstance(item, str)})
        try:
            request = cls.model_validate(value, context=set())
        except ValidationError as error:
            raise _explain(error) from error
        if (characters := characters - request.url_characters()) > MAX_TEXT_CHARACTERS:
            problem = f"The body has {characters} characters of text, and the limit is {MAX_TEXT_CHARACTERS}."
            raise InvalidRequestError(problem, code="context_length_exceeded")
        return request

    def url_characters(self) -> int:
        return 0

    def ignored_fields(self) -> list[str]:
        """Names the unknown keys at every level, each once and without list indexes, as in `messages[].mood`."""
        return list(dict.fromkeys(self._ignored_places("")))

    def _ignored_places(self, prefix: str) -> Iterator[str]:
        for key in self.model_extra or ():
            yield prefix + key[:MAX_KEY_CHARACTERS]
        for key, name in _field_names(type(self)).items():
            value = self.__dict__[name]
            if isinstance(value, Shape):
                yield from value._ignored_places(f"{prefix}{key}.")
            elif isinstance(value, list) and value and isinstance(value[0], Shape):
                for item in value:
                    yield from item._ignored_places(f"{prefix}{key}[].")


@cache
def _field_names(shape: type[Shape]) -> dict[str, str]:
    """Maps each key in a request to its attribute."""
    return {field.alias or name: name for name, field in shape.model_fields.items()}


def _refusal(key: str, advice: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", "unsupported", {"field": key, "advice": advice})


def _read_json(body: bytes) -> Any:
    # Counted before parsing, because millions of tiny values would hold the GIL for seconds.
    if len(body) > MAX_JSON_VALUES and (values := sum(map(body.count, b",[{"))) > MAX_JSON_VALUES:
        raise InvalidRequestError(f"The body has {values} commas and brackets, and the limit is {MAX_JSON_VALUES}.")
    try:
        encoding = json.detect_encoding(body)
        value = orjson.loads(body if encoding == "utf-8" else body.decode(encoding))
    except ValueError as error:
        if "recursion" in str(error) or "depth" in str(error):
            raise InvalidRequestError(
                f"The body is nested over 1024 levels deep, and the limit is {MAX_NESTING}."
            ) from error
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from error
    return value


def _explain(error: ValidationError) -> InvalidRequestError:
    first = error.errors(include_url=False)[0]
    kind, context = first["type"], first.get("ctx", {})
    steps = [step for step in first["loc"] if step not in _UNION_TAGS]
    steps += [context["field"]] if kind == "unsupported" else []
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:MAX_KEY_CHARACTERS]}" for step in steps).lstrip(
        "."
    )
    if kind == "unsupported":
        message = f"{place} is not supported. {context['advice']}"
        return InvalidRequestError(message, param=place, code="unsupported_parameter")
    if kind == "missing":
        return InvalidRequestError(f"{place} is required.", param=place, code="missing_required_parameter")
    if kind == "too_long":
        message = f"{place} has {len(first['input'])} items, and the limit is {context['max_length']}."
        return InvalidRequestError(message, param=place)
    problem = "Input should be an object" if kind.startswith("model_") else first["msg"].removeprefix("Value error, ")
    is_short = isinstance(first["input"], int | float) or (isinstance(first["input"], str) and len(first["input"]) < 64)
    given = f", and is {json.dumps(first['input'])}" if is_short else ""
    return InvalidRequestError(f"{place or 'The body'}: {problem[:200]}{given}.", param=place or None)
