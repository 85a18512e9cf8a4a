"""Declares the result of running one check on one server.

Results are stored, so add fields with defaults, and never rename or retype one.
"""

from typing import Any

from chiasm.documents import Document


class Result(Document):
    refusal: str | None = None  # the server's error if it refused the request; no other field is then set
    prompt: str = ""
    prompt_fingerprint: str = ""
    media: list[str] = []  # a line for each image or video
    settings: dict[str, Any] = {}  # stop tokens, parsers and default sampling, which also affect answers
    answer: str = ""
    reasoning: str = ""
    was_cut: bool = False  # whether the answer ended at max_tokens
    token_ids: list[int] = []
    tokens: list[str] = []
    logprobs: list[float] = []
    logprobs_of_baseline: list[float] | None = None  # the baseline's answer as this server scores it, if comparable
