"""Declares a rollout check, and the built-in checks."""

import base64
from functools import cache, cached_property
from importlib.resources import files
from typing import Annotated, Any

from pydantic import Field, field_validator

from chiasm.documents import Declaration, Json, rules, short_digest

DEFAULT_TOLERANCE = 0.25
Tolerance = Annotated[
    float,
    Field(
        ge=0,
        description="The largest change, in nats, that a check allows in the log-probability of any token of the "
        "recorded answer.",
    ),
]

_TEMPLATE_DATE = "2025-01-01"
_BUILT_IN = "built-in/"  # a user's check cannot have a slash in its name
_FIXED_OPTIONS = {"model", "messages", "stream", "n", "max_tokens", "max_completion_tokens", "temperature"}

_Phrase = Annotated[str | None, Field(min_length=1, max_length=4096)]


class Expect(Declaration):
    model_config = rules(
        {"has(self.contains) || has(self.excludes) || has(self.equals)": "expect needs contains, excludes or equals"}
    )

    contains: _Phrase = Field(default=None, description="Text that the answer must contain, ignoring case.")
    excludes: _Phrase = Field(default=None, description="Text that the answer must not contain, ignoring case.")
    equals: _Phrase = Field(default=None, description="The exact answer, ignoring white space around it.")


class Check(Declaration):
    """A chat request whose prompt and answer must stay the same from one revision to the next."""

    name: str = Field(
        pattern="^[A-Za-z0-9][A-Za-z0-9 ._-]*$",
        max_length=63,
        description="The check's name, which is shown when it fails.",
    )
    messages: list[dict[str, Any]] = Field(
        min_length=1, description="The messages to send, as in a chat completion request."
    )
    options: dict[str, Any] = Field(
        default={}, description="Further fields of the chat completion request, such as tools."
    )
    max_tokens: int = Field(default=256, ge=1, le=8192, description="Maximum tokens to generate, reasoning included.")
    expect: Expect | None = Field(
        default=None,
        description="Conditions on the answer, without its reasoning. They apply even with no earlier revision to "
        "compare with.",
    )

    @field_validator("options")
    @classmethod
    def _reject_fixed_options(cls, options: Json) -> Json:
        if fixed := sorted(options.keys() & _FIXED_OPTIONS):
            raise ValueError(f"{fixed[0]} cannot be an option, because the check sets it")
        return options

    @property
    def may_be_refused(self) -> bool:
        """Whether a refusal passes. It does for the built-in image checks, since not every model takes images."""
        return self.name.startswith(f"{_BUILT_IN}image")

    @property
    def request(self) -> Json:
        return {
            "template_date": _TEMPLATE_DATE,
            **self.options,
            "messages": self.messages,
            "max_tokens": self.max_tokens,
        }

    @cached_property
    def key(self) -> str:
        """The hash of the request. Results are recorded under it, so they outlive a change of name or expectation."""
        return short_digest(self.request)


@cache
def built_in_checks() -> tuple[Check, ...]:
    """Returns the checks that always run. Changing one would orphan its recorded results, so add another instead."""
    drawing = base64.b64encode(files(__package__).joinpath("drawing.png").read_bytes()).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{drawing}"}}
    text = {"type": "text", "text": "Describe this picture."}
    contents = {
        "text": "Explain in two sentences why the sky is blue.",
        "image-before-text": [image, text],
        "image-after-text": [text, image],
    }
    return tuple(
        Check.model_construct(name=_BUILT_IN + name, messages=[{"role": "user", "content": content}], max_tokens=48)
        for name, content in contents.items()
    )
