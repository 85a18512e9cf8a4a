"""Resumes a response that another decoder began, by replaying its tokens: they determine a choice's whole state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from chiasm.errors import InvalidRequestError
from chiasm.v1.decoder_pb2 import FINISH_REASON_UNSPECIFIED, ChoiceDelta, FinishReason
from chiasm_decoder.engine.interfaces import TokenOutput, TokenProcessor


@dataclass
class ReplayedChoice:
    """One choice's tokens so far, with what the client says it received for them and what they produce here."""

    token_ids: list[int] = field(default_factory=list)
    sent_text: list[str] = field(default_factory=list)
    sent_finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    earlier_text: list[str] = field(default_factory=list)  # of all tokens but the last
    last: TokenOutput = field(default_factory=lambda: TokenOutput("", 0))


def replay(
    deltas: Sequence[ChoiceDelta], processors: Mapping[int, TokenProcessor], count: int
) -> dict[int, ReplayedChoice]:
    """Feeds the tokens in `deltas` to the processors of `count` choices. Returns the choices that `deltas` name."""
    replayed: dict[int, ReplayedChoice] = {}
    for delta in deltas:
        choice = replayed.setdefault(delta.index, ReplayedChoice())
        choice.sent_text.append(delta.text)
        choice.sent_finish_reason = choice.sent_finish_reason or delta.finish_reason
        for token_id in delta.token_ids:
            if delta.index >= count or choice.last.finish_reason:
                raise _refusal(f"has tokens for choice {delta.index}, which has finished or was not asked for")
            choice.token_ids.append(token_id)
            choice.earlier_text.append(choice.last.text)
            choice.last = processors[delta.index].add_token(token_id)
    return replayed


def require_consistent(replayed: Mapping[int, ReplayedChoice], count: int) -> None:
    """Raises unless the replay reproduced what the client received, and some choice is unfinished.

    Call it after the grammar, if there is one, has seen each choice's last token, because that may end the choice.
    """
    for index, choice in replayed.items():
        text = "".join(choice.earlier_text) + choice.last.text
        if (text, choice.last.finish_reason) != ("".join(choice.sent_text), choice.sent_finish_reason):
            raise _refusal(f"has a text or finish_reason for choice {index} that does not match its token_ids")
    finished = [choice for choice in replayed.values() if choice.last.finish_reason]
    if len(finished) == count:
        raise _refusal("is the whole answer: every choice has finished, so there is nothing to resume")


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"so_far {problem}.", param="so_far")
