"""The shapes of requests. The decoder checks what the values mean."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from chiasm import limits
from chiasm_gateway.http.request_model import Shape
from chiasm_gateway.openai import unsupported_fields


def _whole(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _at_most(count: int) -> Any:
    return Field(max_length=count, fail_fast=True)


# The ranges that the wire can carry.
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_whole)]
Signed = Annotated[int, Field(ge=-(2**31), lt=2**31), BeforeValidator(_whole)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
JsonObject = dict[str, Any]


class MediaUrl(Shape):
    labels: ClassVar = {"uuid"}
    unsupported: ClassVar = unsupported_fields.OF_MEDIA

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


MediaSource = Annotated[MediaUrl, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)]


class TextPart(Shape):
    labels: ClassVar = {"uuid"}

    type: Literal["text"]
    text: str


class MediaPart(Shape):
    labels: ClassVar = {"uuid"}
    unsupported: ClassVar = unsupported_fields.OF_MEDIA_PART


class ImagePart(MediaPart):
    type: Literal["image_url"]
    source: MediaSource = Field(alias="image_url")


class VideoPart(MediaPart):
    type: Literal["video_url"]
    source: MediaSource = Field(alias="video_url")


def _refusal_as_text(part: Any) -> Any:
    """A refusal is what the assistant said."""
    is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
    return {**part, "type": "text", "text": part.get("refusal")} if is_refusal else part


def _part_tag(part: Any) -> str | None:
    kind = part.get("type") if isinstance(part, dict) else None
    return f"{kind}_part" if kind in ("text", "image_url", "video_url") else None


Part = Annotated[
    Annotated[TextPart, Tag("text_part")]
    | Annotated[ImagePart, Tag("image_url_part")]
    | Annotated[VideoPart, Tag("video_url_part")],
    Discriminator(
        _part_tag, custom_error_type="part", custom_error_message="The type should be text, image_url or video_url"
    ),
    BeforeValidator(_refusal_as_text),
]
Content = Annotated[
    list[Part],
    _at_most(limits.MAX_PARTS),
    BeforeValidator(lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content),
]


class CalledFunction(Shape):
    labels: ClassVar = {"parsed_arguments"}  # the openai client's copy of the arguments
    may_be_empty: ClassVar = {"arguments"}

    name: str
    arguments: str | JsonObject = ""


class ToolCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None  # left over from a stream


class Message(Shape):
    labels: ClassVar = {"id", "parsed"}  # the openai client adds `parsed`, its copy of the content
    unsupported: ClassVar = unsupported_fields.OF_MESSAGE
    may_be_empty: ClassVar = {"content"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[list[ToolCall], _at_most(limits.MAX_PARTS)] = []
    tool_call_id: str = ""
    refusal: Any = None


def _count_parts(messages: Any) -> Any:
    """Before they are checked one by one, which takes far longer."""
    turns = [turn for turn in messages if isinstance(turn, dict)] if isinstance(messages, list) else []
    parts = sum(
        len(turn[key]) for turn in turns for key in ("content", "tool_calls") if isinstance(turn.get(key), list)
    )
    limits.require_within("messages", parts, 0, limits.MAX_PARTS, "The number of parts and tool calls in")
    return messages


Messages = Annotated[list[Message], _at_most(limits.MAX_MESSAGES), BeforeValidator(_count_parts)]


class Function(Shape):
    name: str
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False


class Tool(Shape):
    unsupported: ClassVar = unsupported_fields.OF_TOOL

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Shape):
    name: str = Field(min_length=1)


class ToolChoice(Shape):
    type: Literal["auto", "none", "required", "function"]
    function: FunctionName | None = None


class JsonSchema(Shape):
    name: str = ""
    description: str = ""
    schema_: JsonObject = Field(alias="schema")
    strict: bool = True  # a schema is always enforced


class ResponseFormat(Shape):
    unsupported: ClassVar = unsupported_fields.OF_RESPONSE_FORMAT

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Shape):
    model: str | None = None


class GenerationRequest(ModelRequest):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Count, Field(ge=1, le=limits.MAX_CHOICES)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    cache_salt: str = Field(default="", max_length=1024)
    priority: Signed = 0

    temperature: float | None = None
    top_p: float | None = None
    top_k: Signed | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float], _at_most(limits.MAX_BIASED_TOKENS)
    ] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_whole)] | None = None

    max_tokens: Count | None = None
    min_tokens: Count = 0
    stop: Annotated[list[str], _at_most(limits.MAX_STOPS), BeforeValidator(_listed)] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False


class Conversation(ModelRequest):
    messages: Messages
    tools: Annotated[list[Tool], _at_most(limits.MAX_TOOLS)] = []
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    template_date: str = Field(default="", max_length=10)

    def url_characters(self) -> int:
        return sum(len(source.url) for source in self._media_sources())

    def forget_urls(self) -> None:
        """Frees the data URLs, once their bytes have been read."""
        for source in self._media_sources():
            source.url = ""

    def _media_sources(self) -> list[MediaUrl]:
        parts = (part for message in self.messages for part in message.content or ())
        return [part.source for part in parts if not isinstance(part, TextPart)]


class ChatRequest(Conversation, GenerationRequest):
    unsupported: ClassVar = unsupported_fields.OF_CHAT

    logprobs: bool = False
    top_logprobs: Count = 0
    max_completion_tokens: Count | None = None
    tool_choice: Annotated[ToolChoice, BeforeValidator(lambda it: {"type": it} if isinstance(it, str) else it)] = (
        ToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking_token_budget: Count | None = None
    return_token_ids: bool = False


class ScoreRequest(ChatRequest):
    answer_token_ids: TokenIds


def _prompts(prompt: Any) -> Any:
    is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    prompts = [prompt] if is_one else prompt
    for each in prompts if isinstance(prompts, list) and prompts else [None]:
        is_ids = isinstance(each, list) and all(type(token) is int and 0 <= token < 2**31 for token in each)
        if not is_ids and not isinstance(each, str):
            raise ValueError("Input should be a string, a list of token ids, or a list of either")
    return prompts


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar = unsupported_fields.OF_COMPLETION

    prompt: Annotated[list[str | list[int]], BeforeValidator(_prompts)]
    max_tokens: Count | None = 16
    logprobs: Annotated[Count, Field(le=limits.MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    add_special_tokens: bool = True


class TokenizeRequest(Conversation):
    unsupported: ClassVar = unsupported_fields.OF_CONVERSATION
    may_be_empty: ClassVar = {"prompt"}

    messages: Messages = []
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds
