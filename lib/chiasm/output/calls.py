"""Finds tool calls in an answer, and writes them. What only looks like the start of a call stays text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from chiasm.output import json_text
from chiasm.output.formats import KEY_END, KEY_START, VALUE_END, VALUE_START, ToolSyntax
from chiasm.output.parts import Part, Span
from chiasm.output.reader import Reader, Reading

TOOL_NAME = re.compile(r"[\w.:-]{1,128}")
_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up

Tools: TypeAlias = Mapping[str, Mapping[str, Any]]  # each one's parameter schema, by name


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Call:
    name: str


@dataclass(frozen=True)
class Arguments:
    text: str  # more of the latest call's JSON


class CallReader:
    def __init__(self, syntax: ToolSyntax, tools: Tools) -> None:
        self.spans: list[Span] = []  # of the text whose part became certain in the last `feed`
        self._spanned = 0  # the position at which the spans so far end
        self._body_start = 0  # the position after the latest opening marker
        self._is_in_call = False
        self._syntax = syntax
        self._tools = tools
        self._reader = Reader()
        self._events: list[Content | Call | Arguments] = []
        self._reading = self._read_marked() if syntax.start else self._read_unmarked()

    def feed(self, text: str, *, last: bool = False) -> list[Content | Call | Arguments]:
        self._reader.text += text
        self._reader.has_ended = last
        self.spans = []
        next(self._reading, None)
        if self._reader.record is None:  # or else what has been taken may yet be content
            self._span_to(self._reader.position, Part.TOOL_CALL if self._is_in_call else Part.MARKER)
        events, self._events = self._events, []
        return events

    def _span_to(self, position: int, part: Part) -> None:
        if position > self._spanned:
            self.spans.append(Span(part, position - self._spanned))
            self._spanned = position

    def _content(self, text: str) -> None:
        """`text` is what was taken last."""
        if text:
            self._span_to(self._reader.position - len(text), Part.MARKER)
            self._span_to(self._reader.position, Part.CONTENT)
            self._events.append(Content(text))

    def _arguments(self, text: str) -> None:
        if text:
            self._events.append(Arguments(text))

    def _begin(self, name: str) -> None:
        """From here on it is a call, whatever follows."""
        self._reader.record, self._is_in_call = None, True
        self._span_to(self._body_start, Part.MARKER)
        self._events.append(Call(name))

    def _read_marked(self) -> Reading[None]:
        while (yield from self._reader.until(self._content, self._syntax.opener)):
            if not (yield from self._try_call()):
                continue
            yield from self._reader.space()
            while self._syntax.group_start and (yield from self._reader.sees(self._syntax.start)):
                yield from self._try_call()
                yield from self._reader.space()
            yield from self._skip_end(self._syntax.group_end)
            yield from self._reader.space()

    def _skip_end(self, marker: str) -> Reading[None]:
        """Also what there is of it, if the output was cut off."""
        reader = self._reader
        if not (yield from reader.skip_loosely(marker)) and marker.split()[-1].startswith(reader.text):
            reader.take(len(reader.text))

    def _read_unmarked(self) -> Reading[None]:
        while (yield from self._try_call()):
            yield from self._reader.space()
            yield from self._reader.skip(";")
        yield from self._reader.until(self._content)

    def _try_call(self) -> Reading[bool]:
        reader, syntax = self._reader, self._syntax
        reader.record = []
        yield from reader.space()
        yield from reader.skip(syntax.group_start)
        if (yield from reader.skip_loosely(syntax.start)):
            yield from reader.space()
            self._body_start = reader.position
            yield from {"object": self._read_object, "named": self._read_named, "pairs": self._read_pairs}[
                syntax.body
            ]()
        taken, reader.record = reader.record, None
        if taken is not None:
            self._content("".join(taken))
            return False
        self._span_to(reader.position, Part.TOOL_CALL)
        self._is_in_call = False
        yield from self._skip_end(syntax.end)
        return True

    def _read_object(self) -> Reading[None]:
        reader, is_marked = self._reader, bool(self._syntax.start)
        if not (yield from reader.skip("{")):
            return
        name, early_arguments = "", ""
        while reader.record is not None or (yield from reader.skip(",")):
            yield from reader.space()
            if (yield from reader.peek()) != '"':
                break
            key = json_text.parse((yield from json_text.read_whole_value(reader)))
            if not (is_marked or key in ("name", "type", *_ARGUMENT_KEYS)) and reader.record is not None:
                return  # an answer in JSON
            if not (yield from reader.skip_loosely(":")):
                return
            yield from reader.space()
            if key in _ARGUMENT_KEYS and name and reader.record is not None:
                self._begin(name)
                yield from self._read_arguments()
            else:
                value = yield from json_text.read_whole_value(reader)
                early_arguments = value if key in _ARGUMENT_KEYS else early_arguments
                if key == "name" and not (name := self._as_name(json_text.parse(value))):
                    return
            yield from reader.space()
            if reader.record is not None and not (yield from reader.skip(",")):
                break
        if (yield from reader.skip("}")) and reader.record is not None and name and (is_marked or early_arguments):
            self._begin(name)
            self._arguments(_unquoted(early_arguments))

    def _read_named(self) -> Reading[None]:
        reader = self._reader
        name = self._as_name((yield from self._read_name()))
        if not self._syntax.start and "\n" not in (yield from reader.space()):
            return
        if name and (yield from reader.skip_loosely(self._syntax.before_arguments)):
            yield from reader.space()
            if (yield from reader.peek()) == "{":
                self._begin(name)
                yield from self._read_arguments()

    def _read_pairs(self) -> Reading[None]:
        reader = self._reader
        name = yield from self._read_name()
        yield from reader.space()
        if not name or not (yield from reader.sees(KEY_START, self._syntax.end.strip())):
            return
        self._begin(name)
        self._arguments("{")
        schema, separator = self._tools.get(name, {}), ""
        while (yield from reader.skip_loosely(KEY_START)):
            key: list[str] = []
            yield from reader.until(key.append, KEY_END)
            self._arguments(f"{separator}{json_text.quote(''.join(key).strip())}: ")
            if not (yield from reader.skip_loosely(f"{KEY_END} {VALUE_START}")):
                return
            properties = schema.get("properties")
            own = properties.get("".join(key).strip()) if isinstance(properties, dict) else None
            if not (yield from self._read_bare_value(json_text.types_of(own, schema))):
                return
            separator = ", "
        if (yield from reader.sees(self._syntax.end.strip())):  # or it was cut off, and must not look whole
            self._arguments("}")

    def _read_bare_value(self, types: set[str]) -> Reading[bool]:
        """Strings come without quotes, so only the schema can tell "7" from 7."""
        reader = self._reader
        if types == {"string"}:
            self._arguments('"')
            yield from reader.until(lambda text: self._arguments(json_text.quote(text)[1:-1]), VALUE_END, trim=False)
            self._arguments('"' if reader.text else "")
        else:
            pieces: list[str] = []
            yield from reader.until(pieces.append, VALUE_END, trim=False)
            text = "".join(pieces)
            kind = json_text.type_name(json_text.parse(text, fallback=""))
            is_string = kind == "string" or ("string" in types and kind not in types)
            self._arguments(json_text.quote(text) if is_string else text.strip())
        return bool((yield from reader.skip(VALUE_END)))

    def _read_name(self) -> Reading[str]:
        name = ""
        while (character := (yield from self._reader.peek())) and TOOL_NAME.fullmatch(name + character):
            name += self._reader.take(1)
            if not self._syntax.start and not any(tool.startswith(name) for tool in self._tools):
                break  # ordinary text, which must not be held back
        return name

    def _read_arguments(self) -> Reading[None]:
        if (yield from self._reader.peek()) in ("{", ""):
            yield from json_text.read_value(self._reader, self._arguments)
        else:
            self._arguments(_unquoted((yield from json_text.read_whole_value(self._reader))))

    def _as_name(self, value: Any) -> str:
        return value if isinstance(value, str) and (self._syntax.start or value in self._tools) else ""


def _unquoted(arguments: str) -> str:
    """Some models write the arguments as a string of JSON, or leave out empty ones."""
    value = json_text.parse(arguments, fallback=arguments)
    return "{}" if value in (None, "") else value if isinstance(value, str) else arguments


def write_calls(syntax: ToolSyntax, calls: Sequence[tuple[str, Mapping[str, Any] | str]]) -> str:
    """As the model would have written them. Arguments that are a string were no valid JSON, and stay as they are."""

    def dump(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    def body(name: str, arguments: Mapping[str, Any] | str) -> str:
        text = arguments if isinstance(arguments, str) else dump(arguments)
        if syntax.body == "object":
            return f'{{"name": {dump(name)}, "{syntax.arguments_key}": {text}}}'
        if syntax.body == "named" or isinstance(arguments, str):
            return name + syntax.before_arguments + text
        return name + "".join(
            f"\n{KEY_START}{key}{KEY_END}\n{VALUE_START}{value if isinstance(value, str) else dump(value)}{VALUE_END}"
            for key, value in arguments.items()
        )

    return syntax.group_start + "\n".join(syntax.start + body(*call) + syntax.end for call in calls) + syntax.group_end
