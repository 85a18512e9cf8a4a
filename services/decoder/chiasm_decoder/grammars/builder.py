"""Writes the Lark grammar of a structured answer: JSON, tool calls in the model's own format, or either.

`specify_grammar` is cheap, and runs when a request is prepared. `write_grammar` runs in a worker process.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from chiasm.errors import InvalidRequestError
from chiasm.limits import MAX_REFERENCE_DEPTH, require_within
from chiasm.output import json_text
from chiasm.output.formats import KEY_END, KEY_START, VALUE_END, VALUE_START, ReasoningFormat, ToolSyntax
from chiasm.v1.decoder_pb2 import Chat, Structure
from chiasm_decoder.grammars import schemas
from chiasm_decoder.grammars.simplify import is_impossible, simplified
from chiasm_decoder.prompt.validation import read_object

# Every run of whitespace is bounded, or a model whose preferred tokens are masked may write only whitespace.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,16}", "whitespace_flexible": True, "coerce_one_of": True}
_TERMINALS = [r"SPACE: /[ \n]{1,4}/", "TEXT: /(?s:.*)/"]
_ANY_OBJECT = {"type": "object"}
_UNENFORCED_IN_UNQUOTED_STRINGS = {"pattern", "format", "not", "if"}


@dataclass(frozen=True)
class GrammarSpec:
    """Everything that determines a request's grammar. It is cheap to make, and its digest is the cache key."""

    json_schema: str  # for an answer that is not a tool call; empty if such an answer is unconstrained or not allowed
    tools: tuple[tuple[str, str | None], ...]  # each one's name, and its schema if that is enforced
    must_call: bool
    only_one_call: bool
    syntax: ToolSyntax | None
    reasoning_format: ReasoningFormat | None
    may_think: bool  # the output may begin with reasoning
    digest: bytes = field(init=False, repr=False)

    @property
    def param(self) -> str:
        """The request's field to blame if the grammar cannot be enforced."""
        return "response_format" if self.json_schema else "tools"

    def __post_init__(self) -> None:
        """Computes the digest now, on the thread that prepares the request, and not later on the event loop."""
        object.__setattr__(self, "digest", hashlib.sha256(repr(self).encode()).digest())


@dataclass(frozen=True)
class Grammar:
    """The Lark rules of an answer, without a start rule."""

    rules: list[str]  # the rule `answer`, and all the rules that it refers to
    reasoning_format: ReasoningFormat | None

    def lark(self, *, may_think: bool = False) -> str:
        """Returns the grammar's text. With `may_think`, it also accepts the marker that opens reasoning, and ends
        there.
        """
        start = "start: SPACE? answer"
        if self.reasoning_format and self.reasoning_format.answer_start:
            start = f"start: (SPACE? {_literal(self.reasoning_format.answer_start)})? SPACE? answer"
        if self.reasoning_format and may_think:
            start += f" | SPACE? {_literal(self.reasoning_format.start)}"
        return "\n".join([start, *self.rules, *_TERMINALS])


def specify_grammar(
    structure: Structure,
    chat: Chat,
    syntax: ToolSyntax | None,
    reasoning_format: ReasoningFormat | None,
    may_think: bool,
) -> GrammarSpec | None:
    """Validates tool_choice, and returns what the request's grammar must enforce. None means no constraint."""
    tools = {tool.name: tool.parameters for tool in chat.tools}
    is_forced = structure.must_call or bool(structure.tool_name)
    if structure.tool_name and structure.tool_name not in tools:
        raise InvalidRequestError(
            f"tool_choice names {structure.tool_name!r}, which is not in tools.", param="tool_choice"
        )
    if is_forced and not tools:
        raise InvalidRequestError("tool_choice needs tools.", param="tool_choice")
    strict = {tool.name for tool in chat.tools if tool.strict or is_forced}
    if not (structure.json_schema or strict or (tools and structure.at_most_one_call)):
        return None

    # The arguments of a tool that is not strict are not constrained by its schema.
    offered = tuple(
        (name, schema if name in strict else None)
        for name, schema in tools.items()
        if structure.tool_name in ("", name)
    )
    only_one = structure.at_most_one_call or bool(structure.tool_name)
    json_schema = "" if is_forced else structure.json_schema
    return GrammarSpec(json_schema, offered, is_forced, only_one, syntax, reasoning_format, may_think)


def write_grammar(spec: GrammarSpec) -> Grammar:
    """Parses the schemas and writes the rules. Its cost depends on the client's schemas."""
    writer = _RuleWriter(has_json_answer=bool(spec.json_schema))
    answers = []
    if spec.json_schema:
        answers.append(writer.json(_read_schema(spec.json_schema, "response_format")))
    if spec.tools and spec.syntax:
        tools = {name: None if schema is None else _read_schema(schema, "tools") for name, schema in spec.tools}
        answers.append(
            writer.calls(spec.syntax, tools, spec.only_one_call, may_talk=not answers and not spec.must_call)
        )
    return Grammar([f"answer: {' | '.join(answers)}", *writer.rules], spec.reasoning_format)


def json_expression(schema: Mapping[str, Any]) -> str:
    """Returns the Lark expression for JSON that fits a schema, in llguidance's %json extension."""
    return f"%json {json.dumps({**simplified(schema), 'x-guidance': _JSON_OPTIONS})}"


def _read_schema(text: str, param: str) -> dict[str, Any]:
    schema = read_object(text, param)
    require_within(param, schemas.reference_depth(schema), 0, MAX_REFERENCE_DEPTH, "The depth of the $ref chain in")
    return schema


class _RuleWriter:
    """Collects a grammar's rules. Each method returns a Lark expression, and adds the rules that it refers to."""

    def __init__(self, has_json_answer: bool) -> None:
        self.has_json_answer = has_json_answer
        self.rules: list[str] = []
        self._names: dict[tuple[str, bool], str] = {}  # by expression, so that parameters of one type share a rule

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._rule(json_expression(schema))

    def calls(
        self, syntax: ToolSyntax, tools: Mapping[str, Mapping[str, Any] | None], only_one: bool, may_talk: bool
    ) -> str:
        """Matches one or more tool calls. With `may_talk`, it also matches plain text."""
        body = self._rule(" | ".join(self._body(syntax, name, schema) for name, schema in tools.items()))
        start, end = _literal(syntax.start), _literal(syntax.end)
        more = "" if only_one else f"(SPACE? {start} {body} {end})*"
        opener = syntax.opener
        after_opener = _literal((syntax.group_start + syntax.start).removeprefix(opener))
        rest = f"{after_opener} {body} {end} {more} {_literal(syntax.group_end)}"
        if not may_talk:
            return f"{_literal(opener)} {rest}"
        if opener:
            return f"{self._rule(f'TEXT {_literal(opener)}', lazy=True)} {rest} | TEXT"
        # This format has no opening marker, so plain text is anything that does not begin like a call.
        opening = rf"{_either(map(_literal, tools))} /\s*\n/"
        if syntax.body == "object":
            opening = r'/\{\s*"(name|type|arguments|parameters)"/'
        self.rules.append(rf"TALK: /\S(?s:.*)/ & ~({opening} TEXT)")
        return f"{rest} | TALK"

    def _body(self, syntax: ToolSyntax, name: str, schema: Mapping[str, Any] | None) -> str:
        """Matches the name and the arguments of a call to one tool. A schema of None allows any arguments."""
        if syntax.body == "pairs":
            if schema is not None:
                schema = simplified(schemas.closed(schema))
            return f"{_literal(name)} {self._pairs(name, schema)}"
        schema = _ANY_OBJECT if schema is None else schemas.closed(schema)
        if syntax.body == "object" and not syntax.start and self.has_json_answer:
            # The lexer never backtracks, so a literal that begins with a brace would rule out the JSON answer.
            fields = {"name": {"const": name}, syntax.arguments_key: {"$ref": "#"}}
            return self.json(schemas.detached(schemas.closed({"properties": fields, "required": list(fields)}), schema))
        arguments = self.json(schema)
        if syntax.body == "named":
            return f"{_literal(name + syntax.before_arguments)} {arguments}"
        opening = json.dumps({"name": name, syntax.arguments_key: 0}, ensure_ascii=False).removesuffix("0}")
        return f'{_literal(opening)} {arguments} "}}"'

    def _pairs(self, tool: str, schema: Mapping[str, Any] | None) -> str:
        """Matches arguments that are written as tagged keys and values, as GLM-4.5 does, instead of as JSON."""
        before, between = _literal(f"\n{KEY_START}"), _literal(f"{KEY_END}\n{VALUE_START}")
        if schema and not schema.get("properties") and {"patternProperties", "propertyNames"} & schema.keys():
            raise InvalidRequestError(f"This model needs the parameters of {tool} to be listed by name.", param="tools")
        if schema is None or not (
            {"properties", "$ref", "required"} & schema.keys()
            or schemas.closed(schema).get("additionalProperties") is False
        ):
            extra = (schema or {}).get("additionalProperties", True)
            value = self._value(f"{tool} at #/additionalProperties", extra, schema or {})
            return f"({before} /[^<]{{1,128}}/ {between} {value})*"
        [root, *others] = json_text.alternatives(schema, schema) or [{}]
        properties, required = root.get("properties", {}), root.get("required", [])
        if others or not isinstance(properties, dict) or not isinstance(required, list):
            raise InvalidRequestError(
                f"This model needs the parameters of {tool} to be one plain object.", param="tools"
            )
        pairs = []
        for key, own in (dict.fromkeys(map(str, required), True) | properties).items():
            place = f"{tool} at #/properties/{schemas.pointer_step(key)}"
            if is_impossible(own) and key in required:
                raise InvalidRequestError(f"No value fits the required parameter of {place}.", param="tools")
            if is_impossible(own):
                continue
            pair = f"{before} {_literal(key)} {between} {self._value(place, own, schema)}"
            pairs.append(pair if key in required else f"({pair})?")
        return " ".join(pairs)

    def _value(self, place: str, schema: Any, root: Mapping[str, Any]) -> str:
        """Matches one argument's value and its end tag. `place` names the tool and the parameter, for errors."""
        expressions = []
        for option in schemas.by_type(json_text.alternatives(schema, root)):
            if json_text.types_of(option, root) in ({"string"}, set()):
                expressions.append(self._unquoted_string(place, option))
            else:
                expressions.append(f"{self.json(schemas.detached(option, root))} {_literal(VALUE_END)}")
        return _either(expressions)

    def _unquoted_string(self, place: str, schema: Mapping[str, Any]) -> str:
        """Matches a string value without quotes or escapes, and its end tag."""
        end = _literal(VALUE_END)
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            return _either(_literal(str(value) + VALUE_END) for value in values)
        if keywords := sorted(_UNENFORCED_IN_UNQUOTED_STRINGS & schema.keys()):
            raise InvalidRequestError(
                f"This model's tool-call format has unquoted strings, so {keywords[0]!r} in {place} cannot be "
                "enforced.",
                param="tools",
            )
        if "minLength" not in schema and "maxLength" not in schema:
            return self._rule(f"TEXT {end}", lazy=True)
        low, high = (schema.get(key, "") for key in ("minLength", "maxLength"))
        if not all(bound == "" or isinstance(bound, int) for bound in (low, high)):
            raise InvalidRequestError(f"minLength and maxLength in {place} must be integers.", param="tools")
        name = f"BOUNDED{len(self.rules)}"
        self.rules.append(f"{name}: /(?s:.{{{low or 0},{high}}})/ & ~(TEXT {end} TEXT)")
        return self._rule(f"{name} {end}", lazy=True)

    def _rule(self, expression: str, *, lazy: bool = False) -> str:
        """Returns the name of a rule for the expression. A lazy rule ends at its first possible match."""
        if (expression, lazy) not in self._names:
            name = self._names[expression, lazy] = f"rule{len(self.rules)}"
            self.rules.append(f"{name}{'[lazy]' if lazy else ''}: {expression}")
        return self._names[expression, lazy]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"
