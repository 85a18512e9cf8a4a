"""Rewrites of JSON schemas, on their way into a grammar."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Schema: TypeAlias = Mapping[str, Any]

_KNOWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_EXACT = 2**53 - 1
_DATA = {"const", "enum", "default", "examples"}  # keywords whose values are no schemas
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}


def enforceable(schema: Schema) -> Schema:
    """A format that no standard defines is only a note. Bounds are narrowed to what a double holds exactly."""

    def rewrite(node: dict[str, Any]) -> None:
        if isinstance(node.get("format"), str) and node["format"] not in _KNOWN_FORMATS:
            del node["format"]
        for key in _BOUNDS:
            if node.get("type") == "integer" and isinstance(node.get(key), int | float):
                node[key] = max(-_LARGEST_EXACT, min(node[key], _LARGEST_EXACT))

    return dict(_rewritten(schema, rewrite))


def closed(schema: Schema) -> Schema:
    """A function takes only the parameters that it lists, unless its schema says or needs otherwise."""
    listed, required = schema.get("properties", None if schema else {}), schema.get("required", [])
    is_plain = schema.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref", "patternProperties"})
    lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    return {"type": "object", **({"additionalProperties": False} if is_plain and lists_all else {}), **schema}


def detached(part: Schema, root: Schema) -> Schema:
    """A part of a schema that stands alone, with its references still leading into `root`."""
    has_references = False

    def rewrite(node: dict[str, Any]) -> None:
        nonlocal has_references
        if isinstance(node.get("$ref"), str) and node["$ref"].startswith("#"):
            has_references, node["$ref"] = True, f"#/$defs/root{node['$ref'][1:]}"

    alone = dict(_rewritten(part, rewrite))
    return {**alone, "$defs": {"root": _rewritten(root, rewrite)}} if has_references else alone


def by_type(schemas: list[Schema]) -> Iterable[Schema]:
    """Splits a list of types, because a string is written differently from the rest."""
    for schema in schemas:
        if isinstance(values := schema.get("enum"), list):
            yield from ({"const": value} for value in values)
        elif isinstance(types := schema.get("type"), list):
            yield from ({**schema, "type": name} for name in types)
        else:
            yield schema


def _rewritten(node: Any, rewrite: Callable[[dict[str, Any]], None]) -> Any:
    """A copy in which `rewrite` has changed each schema."""
    if isinstance(node, list):
        return [_rewritten(item, rewrite) for item in node]
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    for key, value in node.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: _rewritten(item, rewrite) for name, item in value.items()}
        elif key not in _DATA:
            copy[key] = _rewritten(value, rewrite)
    rewrite(copy)
    return copy
