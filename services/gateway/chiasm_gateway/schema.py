"""The shape of a chat request. A field that is not listed here is refused by name, never ignored."""

from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from chiasm.errors import InvalidRequestError

# The ranges that the wire can carry. The decoder checks what the values mean.
Count = Annotated[int, Field(ge=0, lt=2**31)]


def _text_as_part(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(orjson.loads(body.removeprefix(b"\xef\xbb\xbf")))
        except orjson.JSONDecodeError as error:
            raise InvalidRequestError(f"The body is not valid JSON: {error}.") from error
        except ValidationError as error:
            raise _explain(error) from error


class ImageUrl(Shape):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class TextPart(Shape):
    type: Literal["text"]
    text: str


class ImagePart(Shape):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)]


class Message(Shape):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], BeforeValidator(_text_as_part)
    ]


class StreamOptions(Shape):
    include_usage: bool = False


class ChatRequest(Shape):
    model: str | None = None
    messages: list[Message]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Count = 1
    logprobs: bool = False
    top_logprobs: Count = 0
    user: str | None = None  # OpenAI's label for an end user; it has no effect on an answer

    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    stop: Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = []
    stop_token_ids: list[Count] = []
    ignore_eos: bool = False


def _explain(error: ValidationError) -> InvalidRequestError:
    first = error.errors(include_url=False, include_input=False)[0]
    steps = list(first["loc"])
    if len(steps) > 4 and steps[2] == "content":
        del steps[4]  # pydantic names the kind of part here
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps).lstrip(".")
    if first["type"] == "extra_forbidden":
        return InvalidRequestError(f"{place} is not supported.", param=place, code="unsupported_parameter")
    if first["type"] == "missing":
        return InvalidRequestError(f"{place} is required.", param=place, code="missing_required_parameter")
    problem = "Input should be an object" if first["type"].startswith("model_") else first["msg"][:200]
    return InvalidRequestError(f"{place or 'The body'}: {problem}.", param=place or None)
