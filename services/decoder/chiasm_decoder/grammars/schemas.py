"""Walks and cuts JSON schemas, and follows their references."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = Mapping[str, Any]

_DATA = {"const", "enum", "default", "examples"}  # keywords whose values are no schemas
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_BY_NAME |= {"dependencies", "dependentRequired", "dependentSchemas"}


def closed(schema: Schema) -> Schema:
    """A function takes only the parameters that it lists, unless its schema says or needs otherwise."""
    listed, required = schema.get("properties", None if schema else {}), schema.get("required", [])
    is_plain = schema.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref", "patternProperties"})
    lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    return {"type": "object", **({"additionalProperties": False} if is_plain and lists_all else {}), **schema}


def detached(part: Schema, root: Schema) -> Schema:
    """A part of a schema that stands alone. It gets a copy of what its references lead to in `root`, and no more."""
    names: dict[str, str] = {}  # by reference
    pending: list[str] = []

    def rewrite(node: dict[str, Any]) -> None:
        if reference := _local_reference(node):
            if reference not in names:
                names[reference] = f"referenced-{len(names)}"
                pending.append(reference)
            if resolve(reference, root) is not None:  # or llguidance names the reference as it was written
                node["$ref"] = f"#/$defs/{names[reference]}"

    alone = dict(rewritten(part, rewrite))
    definitions = dict(own) if isinstance(own := alone.get("$defs"), dict) else {}  # which an $id may name
    for reference in pending:  # which grows meanwhile
        if (target := resolve(reference, root)) is not None:
            definitions[names[reference]] = rewritten(_without_definitions(target), rewrite)
    return {**alone, "$defs": definitions} if definitions else alone


def reference_depth(root: Schema) -> int:
    """The most references that are open at once, if each is followed where it is first met, as a compiler does."""
    seen: set[str] = set()
    path, deepest = [iter(_references(root))], 0
    while path:
        if (reference := next(path[-1], None)) is None:
            path.pop()
        elif reference not in seen:
            seen.add(reference)
            path.append(iter(_references(resolve(reference, root))))
            deepest = max(deepest, len(path) - 1)
    return deepest


def by_type(schemas: list[Schema]) -> Iterable[Schema]:
    """Splits a list of types, because a string is written differently from the rest."""
    for schema in schemas:
        if isinstance(values := schema.get("enum"), list):
            yield from ({"const": value} for value in values)
        elif isinstance(types := schema.get("type"), list):
            yield from ({**schema, "type": name} for name in types)
        else:
            yield schema


def subschemas(node: Any, path: str = "#") -> Iterator[tuple[str, Schema]]:
    """Yields each schema with its JSON pointer, the outer before the inner."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from subschemas(item, f"{path}/{index}")
    elif isinstance(node, dict):
        yield path, node
        for key, value in node.items():
            if key in _BY_NAME and isinstance(value, dict):
                for name, item in value.items():
                    yield from subschemas(item, f"{path}/{key}/{pointer_step(name)}")
            elif key not in _DATA:
                yield from subschemas(value, f"{path}/{pointer_step(key)}")


def pointer_step(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")


def _references(schema: Any) -> list[str]:
    found: list[str] = []
    rewritten(_without_definitions(schema), lambda node: found.append(_local_reference(node)))
    return list(filter(None, found))


def _local_reference(node: Schema) -> str:
    reference = node.get("$ref")
    return reference if isinstance(reference, str) and reference.startswith("#") else ""


def resolve(reference: str, root: Schema) -> Any:
    """Follows a JSON pointer such as #/$defs/Name. None if it leads nowhere."""
    first, *steps = unquote(reference).split("/")
    node: Any = root if first == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _without_definitions(schema: Any) -> Any:
    """Definitions constrain nothing until a reference leads to them."""
    if not isinstance(schema, dict):
        return schema
    return {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}


def rewritten(node: Any, rewrite: Callable[[dict[str, Any]], None]) -> Any:
    """A copy in which `rewrite` has changed each schema."""
    if isinstance(node, list):
        return [rewritten(item, rewrite) for item in node]
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    for key, value in node.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: rewritten(item, rewrite) for name, item in value.items()}
        elif key not in _DATA:
            copy[key] = rewritten(value, rewrite)
    rewrite(copy)
    return copy
