"""Detects requests that use fields which a peer of another release does not know.

Protobuf silently skips an unknown field, which could change an answer. A feature is a field or an enum value of a
service's requests, such as "Sampling.min_p" or "Kind.KIND_VIDEO". The list is derived from the protos, so a new field
needs no further code. A service returns its list from `Describe`, a caller checks each request against that list, and
the service itself rejects fields that it does not know.
"""

from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from chiasm.errors import InvalidRequestError
from chiasm.v1 import decoder_pb2, encoder_pb2

UNSUPPORTED = "unsupported_parameter"

# The features of the first release, which did not report any: the highest number in each message and enum. Never change
# this table.
_FIRST_RELEASE = {
    "Media": 6,
    "Kind": 1,
    "Detail": 1,
    "Origin": 3,
    "Fingerprint": 1,
    "PlanRequest": 3,
    "EncodeRequest": 4,
    "Chat": 5,
    "Ending": 2,
    "Message": 6,
    "Tool": 4,
    "ToolCall": 3,
    "Part": 2,
    "TokenIds": 1,
    "RawText": 2,
    "GenerateRequest": 14,
    "Structure": 4,
    "Sampling": 9,
    "Stopping": 5,
    "GenerateManyRequest": 2,
    "ScoreRequest": 2,
    "TokenizeRequest": 4,
    "DetokenizeRequest": 1,
}


class Features:
    """The features of one service in this release."""

    def __init__(self, service: Any) -> None:
        self._role = service.name.lower()
        self._numbers = {
            f"{owner.name}.{member.name}": (owner.name, member.number)
            for method in service.methods
            for owner, member in _members(method.input_type)
        }
        self.names = sorted(self._numbers)

    def missing_from(self, described: Collection[str]) -> frozenset[str]:
        """Returns the features that a peer lacks, given the list in its `Describe` response."""
        if described:
            return frozenset(self._numbers.keys() - set(described))
        return frozenset(
            name for name, (owner, number) in self._numbers.items() if number > _FIRST_RELEASE.get(owner, -1)
        )

    def require_supported(self, request: Message, missing: Collection[str]) -> None:
        """On the caller's side, rejects a request that uses a feature which the peer lacks."""
        if not missing:
            return
        owners = {name.partition(".")[0] for name in missing}
        for name in _used(request, owners):
            if name in missing:
                raise InvalidRequestError(
                    f"This model's {self._role} is of an older release, which lacks {name}. Upgrade it, or leave that "
                    "option out.",
                    param=name.partition(".")[2],
                    code=UNSUPPORTED,
                )

    def require_known(self, request: Message) -> None:
        """On the service's side, rejects a request that has a field from a later release."""
        for message in _messages(request):
            if unknown := UnknownFieldSet(message):
                raise InvalidRequestError(
                    f"This {self._role} does not know field {unknown[0].field_number} of {message.DESCRIPTOR.name}, "
                    "which comes from a later release. Describe lists the features that it supports.",
                    code=UNSUPPORTED,
                )


@cache
def _nested_fields(descriptor: Any) -> list[Any]:
    """Returns the fields that hold messages, except `so_far`, which only repeats what a decoder has sent."""
    return [
        field
        for field in descriptor.fields
        if field.message_type and not field.message_type.GetOptions().map_entry and field.name != "so_far"
    ]


@cache
def _type_names(descriptor: Any) -> set[str]:
    """Returns the names of a message type and of its fields' enum types."""
    return {descriptor.name, *(field.enum_type.name for field in descriptor.fields if field.enum_type)}


def _members(descriptor: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each field and enum value that a message can hold, with the message or enum that defines it."""
    for field in descriptor.fields:
        yield descriptor, field
        if field.enum_type:
            yield from ((field.enum_type, value) for value in field.enum_type.values)
    for field in _nested_fields(descriptor):
        yield from _members(field.message_type)


def _messages(message: Message) -> Iterator[Message]:
    """Yields a message and all those nested in it. It reads no other field, since reading media would copy the file."""
    yield message
    for field in _nested_fields(message.DESCRIPTOR):
        value = getattr(message, field.name)
        if not isinstance(value, Message):
            for item in value:
                yield from _messages(item)
        elif message.HasField(field.name):
            yield from _messages(value)


def _used(request: Message, owners: set[str]) -> Iterator[str]:
    """Yields the features that a request uses. It may skip those that are not defined by a type in `owners`."""
    for message in _messages(request):
        if owners.isdisjoint(_type_names(message.DESCRIPTOR)):
            continue
        for field, value in message.ListFields():
            yield f"{message.DESCRIPTOR.name}.{field.name}"
            if enum := field.enum_type:
                numbers = [value] if isinstance(value, int) else value
                yield from (f"{enum.name}.{each.name}" for each in enum.values if each.number in numbers)


DECODER = Features(decoder_pb2.DESCRIPTOR.services_by_name["Decoder"])
ENCODER = Features(encoder_pb2.DESCRIPTOR.services_by_name["Encoder"])
