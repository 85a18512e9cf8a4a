"""Compares a check's result with its expectation, and with an earlier result."""

import json
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice

from pydantic import Field

from chiasm.checks.results import Result
from chiasm.checks.suite import Check
from chiasm.documents import Document

_LONGEST_TEXT = 1000
_CONTEXT_WORDS = 6
_MOST_PLACES = 3
_MOST_WORDS = 2000  # matching takes quadratic time


class Finding(Document):
    check: str = Field(description="The check that failed.")
    problem: str = Field(description="How it failed.")
    prompt_difference: str | None = Field(default=None, description="Where the prompts differ: [-before-]{+after+}.")
    answer_before: str | None = Field(default=None, description="The active or recorded answer.")
    answer_after: str | None = Field(default=None, description="The new answer.")


def judge(check: Check, result: Result, baseline: Result | None, tolerance: float) -> Finding | None:
    """With no baseline, only the expectation applies."""
    answered = baseline if baseline and not baseline.refusal else None
    if result.refusal:
        problems = [f"The request is refused: {result.refusal}"] if answered or not check.may_be_refused else []
    else:
        problems = [*(_changes(answered, result, tolerance) if answered else ()), *_disappointments(check, result)]
        if baseline and baseline.refusal and not check.may_be_refused:
            problems.append(f"The request was refused before, so there is nothing to compare: {baseline.refusal}")
    if not problems:
        return None
    return Finding(
        check=check.name,
        problem=_shorten(" ".join(problems)),
        prompt_difference=_prompt_difference(answered, result) if answered and not result.refusal else None,
        answer_before=answered and _whole_answer(answered),
        answer_after=None if result.refusal else _whole_answer(result),
    )


def largest_shift(baseline: Result, result: Result) -> tuple[float, int]:
    """How far a token of the baseline's answer has moved in log-probability, and its place."""
    pairs = zip(baseline.logprobs, result.logprobs_of_baseline or (), strict=False)
    return max(((abs(before - after), place) for place, (before, after) in enumerate(pairs)), default=(0, 0))


def _changes(baseline: Result, result: Result, tolerance: float) -> Iterator[str]:
    shift, place = largest_shift(baseline, result)
    if baseline.prompt_fingerprint != result.prompt_fingerprint:
        yield "The model is shown another prompt."
    elif not result.logprobs_of_baseline:
        yield "The earlier answer was not scored."
    elif shift > tolerance:
        before, after = baseline.logprobs[place], result.logprobs_of_baseline[place]
        yield (
            f"The earlier answer is not as likely: its token {place + 1}, {baseline.tokens[place]!r}, went from a "
            f"log-probability of {before:.2f} to {after:.2f}, and the tolerance is {tolerance:g}."
        )
    else:
        yield from _departures(baseline, result, tolerance)
    for name, before in baseline.settings.items():
        if (after := result.settings.get(name, before)) != before:
            shown = [json.dumps(value, ensure_ascii=False) for value in (before, after)]
            yield f"The {name} changed from {shown[0]} to {shown[1]}."


def _departures(baseline: Result, result: Result, tolerance: float) -> Iterator[str]:
    """The new answer may part from the earlier one only at a near-tie."""
    pairs = zip(baseline.token_ids, result.token_ids, strict=False)
    place = next((place for place, (before, after) in enumerate(pairs) if before != after), None)
    if place is not None:
        # The new token was at most as likely as the one that was chosen before.
        if (gain := result.logprobs[place] - baseline.logprobs[place]) > tolerance:
            yield (
                f"The answers part at token {place + 1}, where {result.tokens[place]!r} has gained at least "
                f"{gain:.2f} in log-probability, and the tolerance is {tolerance:g}."
            )
    elif baseline.token_ids != result.token_ids:
        yield f"The answer ends after {len(result.token_ids)} tokens, and ended after {len(baseline.token_ids)}."
    elif _whole_answer(baseline) != _whole_answer(result):
        yield "The same tokens are read as another answer."


def _disappointments(check: Check, result: Result) -> Iterator[str]:
    if not (expect := check.expect):
        return
    answer = result.answer.casefold()
    cut = f" It was cut off after {check.max_tokens} tokens (maxTokens)." if result.was_cut else ""
    if expect.contains and expect.contains.casefold() not in answer:
        yield f"The answer does not contain {expect.contains!r}.{cut}"
    if expect.excludes and expect.excludes.casefold() in answer:
        yield f"The answer contains {expect.excludes!r}."
    if expect.equals and expect.equals.strip() != result.answer.strip():
        yield f"The answer is not {expect.equals!r}.{cut}"


def _prompt_difference(baseline: Result, result: Result) -> str | None:
    if baseline.prompt_fingerprint == result.prompt_fingerprint:
        return None
    media = [f"[-{old}-]{{+{new}+}}" for old, new in zip(baseline.media, result.media, strict=False) if old != new]
    places = [*media, *islice(_differing_places(baseline.prompt, result.prompt), _MOST_PLACES)]
    # On one line, so that a change in white space can be seen.
    return _shorten(" ... ".join(places).replace("\n", "\\n")) or "The text is the same, and its tokens are not."


def _differing_places(before: str, after: str) -> Iterator[str]:
    old, new = (re.findall(r"<[^<>\s]+>(?:×\d+)?|\w+|.", text, re.DOTALL) for text in (before, after))
    same = next(
        (i for i, (one, other) in enumerate(zip(old, new, strict=False)) if one != other), min(len(old), len(new))
    )
    start = max(0, same - _CONTEXT_WORDS)
    old, new = old[start : start + _MOST_WORDS], new[start : start + _MOST_WORDS]
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_WORDS):
        place = ""
        for kind, old_start, old_end, new_start, new_end in group:
            removed, added = (
                _shorten("".join(words), 200) for words in (old[old_start:old_end], new[new_start:new_end])
            )
            place += removed if kind == "equal" else f"{removed and f'[-{removed}-]'}{added and f'{{+{added}+}}'}"
        yield place


def _whole_answer(result: Result) -> str:
    return _shorten(f"{result.answer} (reasoning: {result.reasoning})".lstrip() if result.reasoning else result.answer)


def _shorten(text: str, most: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"
