"""Rewrites a JSON schema into the keywords that llguidance enforces, and drops those that constrain nothing."""

from typing import Any

from chiasm_decoder.grammars.schemas import Schema, detached, resolve, rewritten, subschemas

_ANNOTATIONS = ("title", "description", "$comment", "default", "examples", "contentSchema")
_KNOWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_LARGEST_EXACT = 2**53 - 1
_ANYTHING: tuple[Any, ...] = (True, {})
_NOTHING: dict[str, Any] = {"allOf": [False]}  # `false`, as an object
# The values with which a keyword constrains nothing.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "else": _ANYTHING,
    "minProperties": (0,),
    "not": (False,),
    "then": _ANYTHING,
    "unevaluatedItems": _ANYTHING,
    "unevaluatedProperties": _ANYTHING,
    "uniqueItems": (False,),
}
_NEEDS = {  # keywords that have no effect without one of these beside them
    "if": {"then", "else"},
    "then": {"if"},
    "else": {"if"},
    "minContains": {"contains"},
    "maxContains": {"contains"},
}
# Keywords whose subschemas may be moved or dropped here, which would break a reference into them.
_MOVED = {"additionalProperties", "anyOf", "oneOf", "propertyNames", "unevaluatedProperties", "contentSchema"}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}

# llguidance has no look-ahead. These patterns of zod's and pydantic's have one, and match the same text without it.
WITHOUT_LOOK_AHEAD = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}


def simplified(schema: Schema, root: Schema | None = None) -> Schema:
    """Returns a schema that allows the same values. `root` is what references lead into, if that is not `schema`.

    There are two exceptions. A format that no standard defines is only a note, and the bounds of an integer are
    narrowed to what a double holds exactly. Annotations are dropped too, so that parameters that differ only in those
    share one rule of the grammar.
    """

    def rewrite(node: dict[str, Any]) -> None:
        _drop_idle_keywords(node)
        _drop_impossible_options(node)
        if "unevaluatedProperties" in node and _COMBINERS.isdisjoint(node):
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        _spell_out_property_names(node, root or schema)
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = WITHOUT_LOOK_AHEAD.get(pattern, pattern)
        _narrow_integer_bounds(node)

    if any(_MOVED.intersection(str(node.get("$ref")).split("/")) for _, node in subschemas(schema)):
        schema = detached(schema, schema)  # so that each reference leads to a definition, which stays in its place
    return dict(rewritten(schema, rewrite))


def is_impossible(simplified_schema: Any) -> bool:
    """Returns whether a simplified schema is the one that no value fits."""
    return simplified_schema in (False, _NOTHING)


def _drop_idle_keywords(node: dict[str, Any]) -> None:
    """Removes annotations, unknown formats and keywords that have no effect."""
    for key in _ANNOTATIONS:
        node.pop(key, None)
    if isinstance(node.get("format"), str) and node["format"] not in _KNOWN_FORMATS:
        del node["format"]
    if node.get("maxItems") in (0, 1) or not _may_be(node, "array"):
        node.pop("uniqueItems", None)
    for key in node.keys() & _NEUTRAL_VALUES:
        if node[key] in _NEUTRAL_VALUES[key]:
            del node[key]
    for key in node.keys() & _NEEDS:
        if _NEEDS[key].isdisjoint(node):
            del node[key]


def _may_be(node: Schema, kind: str) -> bool:
    named = node.get("type", kind)
    return kind in named if isinstance(named, list) else bool(named == kind)


def _narrow_integer_bounds(node: dict[str, Any]) -> None:
    if not _may_be(node, "integer") or _may_be(node, "number"):
        return
    for key in ("minimum", "exclusiveMinimum"):
        if type(node.get(key)) in (int, float):
            node[key] = max(node[key], -_LARGEST_EXACT)
    for key in ("maximum", "exclusiveMaximum"):
        if type(node.get(key)) in (int, float):
            node[key] = min(node[key], _LARGEST_EXACT)


def _drop_impossible_options(node: dict[str, Any]) -> None:
    """Removes the alternatives that no value fits. zod writes `undefined` as one: `{"not": {}}`."""
    if node.get("not") in _ANYTHING:
        node.clear()
        node.update(_NOTHING)
    for key in ("anyOf", "oneOf"):
        if isinstance(options := node.get(key), list):
            node[key] = [option for option in options if not is_impossible(option)] or options


def _spell_out_property_names(node: dict[str, Any], root: Schema) -> None:
    """Rewrites `propertyNames`, which llguidance lacks: to `properties` for listed keys, or `patternProperties`."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = resolve(str(names["$ref"]), root)
    if names is True:
        names = {}
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    names = {key: value for key, value in names.items() if key != "type"}
    _drop_idle_keywords(names)
    values = node.get("additionalProperties", True)
    if names in ({}, {"minLength": 0}):
        keys = {}
    elif node.get("properties") or node.get("patternProperties") or "unevaluatedProperties" in node:
        return
    elif names.keys() in ({"const"}, {"enum"}) and isinstance(listed := names.get("enum", [*names.values()]), list):
        keys = {"properties": {name: values for name in listed if isinstance(name, str)}}
    elif names.keys() == {"pattern"}:
        keys = {"patternProperties": {str(names["pattern"]): values}}
    elif names.keys() <= {"minLength", "maxLength"} and all(type(bound) is int for bound in names.values()):
        keys = {"patternProperties": {rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": values}}
    else:
        return
    del node["propertyNames"]
    if keys:
        node.update(keys, additionalProperties=False)
