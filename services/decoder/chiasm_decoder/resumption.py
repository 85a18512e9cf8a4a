"""Going on with an answer that another decoder began. A choice's whole state follows from its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from chiasm.errors import InvalidRequestError
from chiasm.v1.decoder_pb2 import ChoiceDelta
from chiasm_decoder.choice import Progress, Writer


class Replayed(NamedTuple):
    unfinished: dict[int, list[int]]  # the tokens so far, by choice
    tokens: int
    reasoning_tokens: list[int]  # by choice


def replay(deltas: Sequence[ChoiceDelta], choices: list[Writer]) -> Replayed:
    """Brings each choice to where the deltas left it."""
    unfinished: dict[int, list[int]] = {index: [] for index in range(len(choices))}
    reasoning_tokens = [0] * len(choices)
    for delta in deltas:
        text, progress = "", Progress("", 0)
        for token_id in delta.token_ids:
            if delta.index not in unfinished:
                raise _refusal(f"has tokens for the choice {delta.index}, which is over or was not asked for")
            unfinished[delta.index].append(token_id)
            progress = choices[delta.index].add(token_id)
            text += progress.text
            reasoning_tokens[delta.index] = progress.reasoning_tokens
            if progress.finish_reason:
                del unfinished[delta.index]
        if (text, progress.finish_reason) != (delta.text, delta.finish_reason):
            raise _refusal(f"has a text or an end for the choice {delta.index} that its tokens do not give")
    if not unfinished:
        raise _refusal("is the whole answer")
    return Replayed(unfinished, sum(len(delta.token_ids) for delta in deltas), reasoning_tokens)


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"so_far {problem}.", param="so_far")
