"""Which of the ready decoders can serve a request, and in what order they should be tried."""

import hashlib
import math
from typing import TypeAlias

from chiasm.errors import ChiasmError
from chiasm.media import has_media
from chiasm.net import features
from chiasm.net.replica_pool import by_affinity
from chiasm.output.wire import syntax_from_wire
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.routing.discovery import Decoder

EARLY_USAGE = "GenerateRequest.early_usage"  # changes no answer, so it is just left out for a decoder that lacks it

_LOAD_TOLERANCE = 1.25  # of the mean, before a conversation leaves the decoder that has its prefix
_OPENING = 256  # characters or tokens of a prompt that is no chat

Request: TypeAlias = wire.GenerateRequest | wire.ScoreRequest | wire.TokenizeRequest | wire.DetokenizeRequest


def needs_encoder(request: Request) -> bool:
    request = prompted(request)
    return not isinstance(request, wire.DetokenizeRequest) and has_media(request.chat)


def rank(request: Request, ready: list[Decoder]) -> list[Decoder]:
    """Leaves out decoders of a release that does not fit the request. If that is all of them, it raises the reason."""
    reasons = {decoder: _incompatibility(request, decoder) for decoder in ready}
    capable = [decoder for decoder, reason in reasons.items() if reason is None]
    if not capable and (reason := next(iter(reasons.values()), None)):
        raise reason
    if len(capable) <= 1:
        return capable
    most = math.ceil(_LOAD_TOLERANCE * (sum(peer.in_flight for peer in capable) + 1) / len(capable))
    return sorted(by_affinity(_conversation_key(prompted(request)), capable), key=lambda peer: peer.in_flight >= most)


def _incompatibility(request: Request, decoder: Decoder) -> ChiasmError | None:
    if report := decoder.report:
        try:
            features.DECODER.require_supported(request, report.missing_features - {EARLY_USAGE})
            if isinstance(request, wire.GenerateRequest) and request.chat.tools:
                syntax_from_wire(report.description.output_format)
        except ChiasmError as error:
            return error
    return None


def prompted(request: Request) -> wire.GenerateRequest | wire.TokenizeRequest | wire.DetokenizeRequest:
    return request.request if isinstance(request, wire.ScoreRequest) else request


def _conversation_key(request: Request) -> bytes:
    """What later turns and new questions have in common: the first question's picture, or else its text."""
    if not isinstance(request, wire.GenerateRequest):
        return b""
    parts = next((message.content for message in request.chat.messages if message.role == "user"), ())
    picture = next((part.media.data or part.media.digest.encode() for part in parts if part.HasField("media")), None)
    opening = f"{request.raw_text.text[:_OPENING]}{request.token_ids.ids[:_OPENING]}"
    return hashlib.sha256(picture or "".join([opening, *(part.text for part in parts)]).encode()).digest()
