"""What each side of a gRPC call understands. Protobuf skips an unknown field in silence, which could change an answer.

A feature is a field or an enum value of a service's requests, such as "Sampling.min_p" or "Kind.KIND_VIDEO". The list
is read from the protos, so a new field is covered with no further code. A service gives its list in `Describe`, a
caller checks a request against it, and the service itself refuses a field that it does not know.
"""

from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from chiasm.errors import InvalidRequestError
from chiasm.v1 import decoder_pb2, encoder_pb2

UNSUPPORTED = "unsupported_parameter"

# The release before `features`, as the highest number in each message and enum. Never change it.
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
    """Those of one service, as this release has them."""

    def __init__(self, service: Any) -> None:
        self._role = service.name.lower()
        self._numbers = {
            f"{owner.name}.{member.name}": (owner.name, member.number)
            for method in service.methods
            for owner, member in _members(method.input_type)
        }
        self.names = sorted(self._numbers)

    def missing_from(self, described: Collection[str]) -> frozenset[str]:
        """The features that a peer lacks, given those in its `Describe` reply."""
        if described:
            return frozenset(self._numbers.keys() - set(described))
        return frozenset(
            name for name, (owner, number) in self._numbers.items() if number > _FIRST_RELEASE.get(owner, -1)
        )

    def require_supported(self, request: Message, missing: Collection[str]) -> None:
        """For a caller: refuses a request that uses one of the peer's missing features."""
        owners = {name.partition(".")[0] for name in missing}
        for name in _used(request, owners) if missing else ():
            if name in missing:
                raise InvalidRequestError(
                    f"This model's {self._role} is of an older release, which lacks {name}. Upgrade it, or leave that "
                    "option out.",
                    param=name.partition(".")[2],
                    code=UNSUPPORTED,
                )

    def require_known(self, request: Message) -> None:
        """For the service: refuses a request with a field of a later release."""
        for message in _messages(request):
            if unknown := UnknownFieldSet(message):
                raise InvalidRequestError(
                    f"This {self._role} does not know field {unknown[0].field_number} of {message.DESCRIPTOR.name}, "
                    "which is of a later release. Describe lists the features that it has.",
                    code=UNSUPPORTED,
                )


@cache
def _nested_fields(descriptor: Any) -> list[Any]:
    """The fields that hold messages. `so_far` is left out, because it only repeats what a decoder has sent."""
    return [
        field
        for field in descriptor.fields
        if field.message_type and not field.message_type.GetOptions().map_entry and field.name != "so_far"
    ]


@cache
def _definers(descriptor: Any) -> set[str]:
    """The names of a message and of its fields' enums."""
    return {descriptor.name, *(field.enum_type.name for field in descriptor.fields if field.enum_type)}


def _members(descriptor: Any) -> Iterator[tuple[Any, Any]]:
    """Each field and enum value that a message can hold, with the message or enum that defines it."""
    for field in descriptor.fields:
        yield descriptor, field
        if field.enum_type:
            yield from ((field.enum_type, value) for value in field.enum_type.values)
    for field in _nested_fields(descriptor):
        yield from _members(field.message_type)


def _messages(message: Message) -> Iterator[Message]:
    """A message and all those inside it. No other field is read, which for media would copy the file."""
    yield message
    for field in _nested_fields(message.DESCRIPTOR):
        value = getattr(message, field.name)
        if not isinstance(value, Message):
            for item in value:
                yield from _messages(item)
        elif message.HasField(field.name):
            yield from _messages(value)


def _used(request: Message, owners: set[str]) -> Iterator[str]:
    """The features that a request uses, at least those that these messages and enums define."""
    for message in _messages(request):
        if owners.isdisjoint(_definers(message.DESCRIPTOR)):
            continue
        for field, value in message.ListFields():
            yield f"{message.DESCRIPTOR.name}.{field.name}"
            if enum := field.enum_type:
                numbers = [value] if isinstance(value, int) else value
                yield from (f"{enum.name}.{each.name}" for each in enum.values if each.number in numbers)


DECODER = Features(decoder_pb2.DESCRIPTOR.services_by_name["Decoder"])
ENCODER = Features(encoder_pb2.DESCRIPTOR.services_by_name["Encoder"])
