"""What a check is, and the built-in ones."""

import base64
from functools import cache, cached_property
from importlib.resources import files
from typing import Annotated, Any

from pydantic import Field, field_validator

from chiasm.documents import Declaration, Json, rules, short_digest

DEFAULT_TOLERANCE = 0.25
Tolerance = Annotated[
    float, Field(ge=0, description="How far the log-probability of any token of a recorded answer may move, in nats.")
]

_TEMPLATE_DATE = "2025-01-01"
_BUILT_IN = "built-in/"  # no name of a user's has a slash
_FIXED_OPTIONS = {"model", "messages", "stream", "n", "max_tokens", "max_completion_tokens", "temperature"}

_Phrase = Annotated[str | None, Field(min_length=1, max_length=4096)]


class Expect(Declaration):
    model_config = rules({"has(self.contains) || has(self.excludes) || has(self.equals)": "expect is empty"})

    contains: _Phrase = Field(default=None, description="Text that the answer must have, in any case.")
    excludes: _Phrase = Field(default=None, description="Text that it must not have, in any case.")
    equals: _Phrase = Field(default=None, description="The whole answer, apart from spaces around it.")


class Check(Declaration):
    name: str = Field(pattern="^[A-Za-z0-9][A-Za-z0-9 ._-]*$", max_length=63, description="Shown when it fails.")
    messages: list[dict[str, Any]] = Field(min_length=1, description="As in a chat completion.")
    options: dict[str, Any] = Field(default={}, description="More fields of the request, such as tools.")
    max_tokens: int = Field(default=256, ge=1, le=8192, description="The longest answer, with its reasoning.")
    expect: Expect | None = Field(default=None, description="What must hold of the answer, whatever the model.")

    @field_validator("options")
    @classmethod
    def _leave_fixed_options(cls, options: Json) -> Json:
        if fixed := sorted(options.keys() & _FIXED_OPTIONS):
            raise ValueError(f"a check sets {fixed[0]} itself")
        return options

    @property
    def may_be_refused(self) -> bool:
        """Not every model takes the built-in picture."""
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
        """Its results are recorded under this, so they outlive a change of name or expectation."""
        return short_digest(self.request)


@cache
def built_in_checks() -> tuple[Check, ...]:
    """Changing one would orphan its recorded results: add another."""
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
