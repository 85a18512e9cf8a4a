"""Refuses, before any work is done, a non-streaming request whose response could outgrow --max-reply-mib."""

from chiasm.errors import InvalidRequestError
from chiasm.limits import MAX_TOP_LOGPROBS
from chiasm.net.admission import REPLY_TOO_LARGE, ReplyBuffer
from chiasm.system.resources import MIB
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.openai import schema
from chiasm_gateway.routing.discovery import ServedModel

# The bytes that a response takes for a typical token, and for each of its log-probabilities.
_TOKEN_BYTES = 16
_LOGPROB_BYTES = 96


def require_generation_fits(
    buffer: ReplyBuffer, body: schema.GenerationRequest, generates: list[wire.GenerateRequest], model: ServedModel
) -> None:
    """Checks a chat or a completion. One without max_tokens passes, and its response is only counted as it grows."""
    if body.stream:
        return
    first, choices = generates[0], body.n * len(generates)
    top_logprobs = first.top_logprobs if first.HasField("top_logprobs") else None
    max_tokens = first.stopping.max_tokens
    if max_tokens > model.max_model_len or (top_logprobs or 0) > MAX_TOP_LOGPROBS:
        return  # the decoder refuses a value that is out of range, and names it
    cause = f"n={choices}, max_tokens={max_tokens} and top_logprobs={top_logprobs or 0}"
    _require_fits(buffer, choices * max_tokens, top_logprobs, cause)


def require_scores_fit(buffer: ReplyBuffer, body: schema.ScoreRequest, model: ServedModel) -> None:
    tokens = min(len(body.answer_token_ids), model.max_model_len)
    top_logprobs = min(body.top_logprobs, MAX_TOP_LOGPROBS)
    _require_fits(buffer, tokens, top_logprobs, f"{tokens} tokens and top_logprobs={top_logprobs}")


def _require_fits(buffer: ReplyBuffer, tokens: int, top_logprobs: int | None, cause: str) -> None:
    """`top_logprobs` is None without log-probabilities. `cause` names the fields that decide the size."""
    bytes_per_token = _TOKEN_BYTES
    if top_logprobs is not None:
        bytes_per_token += (1 + top_logprobs) * _LOGPROB_BYTES
    size = tokens * bytes_per_token
    if size > buffer.max_bytes:
        raise InvalidRequestError(
            f"With {cause} the reply could grow to {size / MIB:.0f} MiB, and the limit for one that is not streamed "
            f"is {buffer.max_bytes // MIB} MiB (--max-reply-mib).",
            code=REPLY_TOO_LARGE,
        )
