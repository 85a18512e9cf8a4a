"""Going on with an answer that another decoder began. A choice's whole state follows from its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from chiasm.errors import InvalidRequestError
from chiasm.v1.decoder_pb2 import FINISH_REASON_UNSPECIFIED, ChoiceDelta, FinishReason
from chiasm_decoder.engine.interfaces import Progress, Writer


@dataclass
class Replayed:
    """One choice's tokens so far: what the client was told of them, and what they give here."""

    token_ids: list[int] = field(default_factory=list)
    told_text: list[str] = field(default_factory=list)
    told_finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    earlier_text: list[str] = field(default_factory=list)  # of all tokens but the last
    last: Progress = field(default_factory=lambda: Progress("", 0))


def replay(deltas: Sequence[ChoiceDelta], choices: Mapping[int, Writer], count: int) -> dict[int, Replayed]:
    """Feeds each of `count` choices its tokens. Returns those that have any, for `require_consistent`."""
    replayed: dict[int, Replayed] = {}
    for delta in deltas:
        own = replayed.setdefault(delta.index, Replayed())
        own.told_text.append(delta.text)
        own.told_finish_reason = own.told_finish_reason or delta.finish_reason
        for token_id in delta.token_ids:
            if delta.index >= count or own.last.finish_reason:
                raise _refusal(f"has tokens for the choice {delta.index}, which is over or was not asked for")
            own.token_ids.append(token_id)
            own.earlier_text.append(own.last.text)
            own.last = choices[delta.index].add(token_id)
    return replayed


def require_consistent(replayed: Mapping[int, Replayed], count: int) -> None:
    """Call it once a grammar, if there is one, has had its say on each choice's last token."""
    for index, own in replayed.items():
        text = "".join(own.earlier_text) + own.last.text
        if (text, own.last.finish_reason) != ("".join(own.told_text), own.told_finish_reason):
            raise _refusal(f"has a text or an end for the choice {index} that its tokens do not give")
    if sum(bool(own.last.finish_reason) for own in replayed.values()) == count:
        raise _refusal("is the whole answer")


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"so_far {problem}.", param="so_far")
