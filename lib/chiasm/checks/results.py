"""What a server made of a check. Results are stored, so add fields with defaults, and never rename or retype one."""

from typing import Any

from chiasm.documents import Document


class Result(Document):
    refusal: str | None = None  # the server's error, in which case there is nothing else
    prompt: str = ""
    prompt_fingerprint: str = ""
    media: list[str] = []  # a line for each picture or video
    settings: dict[str, Any] = {}  # what decides answers besides the prompt and the weights
    answer: str = ""
    reasoning: str = ""
    was_cut: bool = False
    token_ids: list[int] = []
    tokens: list[str] = []
    logprobs: list[float] = []
    logprobs_of_baseline: list[float] | None = None  # of the earlier answer's tokens, if there was one to score
