"""From a body's bytes to a checked request. A field that a shape does not list is refused by name, never ignored."""

import json
from functools import cache
from typing import Any, ClassVar, Self

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from chiasm.errors import InvalidRequestError
from chiasm.limits import MAX_JSON_VALUES, MAX_NESTING, MAX_TEXT_CHARACTERS, json_levels
from chiasm_gateway.data_urls import cut_out_long_urls

_UNION_TAGS = {
    "text_part",
    "image_url_part",
    "video_url_part",
}  # steps in pydantic's locations that are no part of the request


class Shape(BaseModel):
    model_config = ConfigDict(strict=True)

    # Options that Chiasm lacks, with the values at which they ask for nothing.
    harmless: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        fields = _field_names(cls)
        given = {key: item for key, item in value.items() if item is not None}  # null means absent
        for key, item in given.items():
            if key not in fields and item not in cls.harmless.get(key, []):
                raise PydanticCustomError("unsupported", "unsupported", {"field": key})
        return given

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
            request = cls.model_validate(value)
        except ValidationError as error:
            raise _explain(error) from error
        if (characters := characters - request.url_characters()) > MAX_TEXT_CHARACTERS:
            problem = f"The body has {characters} characters of text, and the limit is {MAX_TEXT_CHARACTERS}."
            raise InvalidRequestError(problem, code="context_length_exceeded")
        return request

    def url_characters(self) -> int:
        return 0


@cache
def _field_names(shape: type[Shape]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in shape.model_fields.items())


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
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps).lstrip(".")
    if kind == "unsupported":
        return InvalidRequestError(f"{place} is not supported.", param=place, code="unsupported_parameter")
    if kind == "missing":
        return InvalidRequestError(f"{place} is required.", param=place, code="missing_required_parameter")
    if kind == "too_long":
        message = f"{place} has {len(first['input'])} items, and the limit is {context['max_length']}."
        return InvalidRequestError(message, param=place)
    problem = "Input should be an object" if kind.startswith("model_") else first["msg"].removeprefix("Value error, ")
    is_short = isinstance(first["input"], int | float) or (isinstance(first["input"], str) and len(first["input"]) < 64)
    given = f", and is {json.dumps(first['input'])}" if is_short else ""
    return InvalidRequestError(f"{place or 'The body'}: {problem[:200]}{given}.", param=place or None)
