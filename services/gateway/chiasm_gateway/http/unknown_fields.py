"""The rule for keys that a request's shape does not list: which are accepted, refused or ignored. See docs/api.md."""

from collections.abc import Iterable
from difflib import SequenceMatcher
from typing import Any, NamedTuple
from urllib.parse import quote

IGNORED_HEADER = "X-Chiasm-Ignored-Fields"
MAX_UNKNOWN_KEYS = 64  # different ones in a request, because each is compared with every real field
MAX_KEY_CHARACTERS = 64  # of a key that is quoted

_MAX_HEADER_CHARACTERS = 1024  # proxies such as nginx allow 4 KiB for all of a response's headers
_LABELS = {
    "annotations",
    "cache_control",
    "include_obfuscation",
    "metadata",
    "prediction",
    "provider_specific_fields",
    "reasoning_details",
    "refusal",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
}


class Unsupported(NamedTuple):
    """A field of OpenAI's or of another server that would change the answer, and that Chiasm cannot honour."""

    remedy: str
    neutral: tuple[Any, ...] = ()  # the values at which it asks for nothing


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def is_label(key: str) -> bool:
    """Whether the key is a label, a hint or the echo of a reply, which is accepted at any level and has no effect."""
    return key in _LABELS or key.startswith("prompt_cache_")


def near_miss(key: str, fields: Iterable[str]) -> str | None:
    """Returns the field that the key probably misspells.

    Letter case and separators do not count. Beyond that, a field of four letters or more may be off by one letter, and
    one of ten or more by two.
    """
    typed = _letters(key[:MAX_KEY_CHARACTERS])
    misses = []
    for field in fields:
        real = _letters(field)
        allowed = 2 if len(real) >= 10 else 1 if len(real) >= 4 else 0
        if abs(len(real) - len(typed)) <= allowed and (typos := _typos(real, typed)) <= allowed:
            misses.append((typos, field))
    return min(misses)[-1] if misses else None


def header_value(places: list[str]) -> str:
    """Joins the ignored fields, percent-encoded. A list that is too long for a header ends with `...`."""
    value = ", ".join(quote(place, safe="[]") for place in places)
    if len(value) <= _MAX_HEADER_CHARACTERS:
        return value
    return value[:_MAX_HEADER_CHARACTERS].rpartition(" ")[0] + " ..."


def _typos(real: str, typed: str) -> int:
    """The letters that are added, missing or wrong. One that is only out of place counts once."""
    edits = [edit for edit in SequenceMatcher(a=real, b=typed).get_opcodes() if edit[0] != "equal"]
    count = sum(max(real_end - real_start, end - start) for _, real_start, real_end, start, end in edits)
    return 1 if count == 2 and sorted(real) == sorted(typed) else count


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
