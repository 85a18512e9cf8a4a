"""Helpers that traverse JSON schemas, extract parts of them, and resolve their references."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = Mapping[str, Any]

_DATA = {"const", "enum", "default", "examples"}  # keywords whose values are data, not schemas
# Keywords whose values are keyed by names that the schema's author chose.
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_BY_NAME |= {"dependencies", "dependentRequired", "dependentSchemas"}


def closed(schema: Schema) -> Schema:
    """Forbids the parameters that a tool's schema does not list, unless the schema allows or needs them."""
    listed, required = schema.get("properties", None if schema else {}), schema.get("required", [])
    is_plain = schema.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref", "patternProperties"})
    lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    defaults: dict[str, Any] = {"type": "object"}
    if is_plain and lists_all:
        defaults["additionalProperties"] = False
    return {**defaults, **schema}


def detached(part: Schema, root: Schema) -> Schema:
    """Makes a part of `root` a schema of its own, with copies of only the definitions that it refers to."""
    names: dict[str, str] = {}  # by reference
    pending: list[str] = []

    def rewrite(node: dict[str, Any]) -> None:
        if reference := _local_reference(node):
            if reference not in names:
                names[reference] = f"referenced-{len(names)}"
                pending.append(reference)
            if resolve(reference, root) is not None:  # a broken one stays as written, for llguidance's error
                node["$ref"] = f"#/$defs/{names[reference]}"

    alone = dict(rewritten(part, rewrite))
    definitions = dict(own) if isinstance(own := alone.get("$defs"), dict) else {}  # an $id may refer to these
    for reference in pending:  # `rewrite` appends to the list during the loop
        if (target := resolve(reference, root)) is not None:
            definitions[names[reference]] = rewritten(_without_definitions(target), rewrite)
    return {**alone, "$defs": definitions} if definitions else alone


def reference_depth(root: Schema) -> int:
    """Returns the longest chain of open references, if each is followed where it first appears, as a compiler does."""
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
    """Splits each enum and each list of types into alternatives, because a string is written unlike other types."""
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
    """Escapes a name for use in a JSON pointer."""
    return name.replace("~", "~0").replace("/", "~1")


def _references(schema: Any) -> list[str]:
    found: list[str] = []
    rewritten(_without_definitions(schema), lambda node: found.append(_local_reference(node)))
    return list(filter(None, found))


def _local_reference(node: Schema) -> str:
    reference = node.get("$ref")
    return reference if isinstance(reference, str) and reference.startswith("#") else ""


def resolve(reference: str, root: Schema) -> Any:
    """Follows a JSON pointer such as #/$defs/Name. Returns None if it leads nowhere."""
    first, *steps = unquote(reference).split("/")
    node: Any = root if first == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _without_definitions(schema: Any) -> Any:
    """Drops a schema's definitions, which constrain nothing until a reference leads to them."""
    if not isinstance(schema, dict):
        return schema
    return {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}


def rewritten(node: Any, rewrite: Callable[[dict[str, Any]], None]) -> Any:
    """Returns a copy in which `rewrite` has changed each subschema in place, the inner before the outer."""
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
