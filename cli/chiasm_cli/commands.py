"""The table of commands, and the settings of those that are clients."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, PositiveInt

from chiasm.checks.suite import DEFAULT_TOLERANCE, Tolerance
from chiasm.settings import (
    API_KEY_VARIABLE,
    DecoderSettings,
    EncoderSettings,
    GatewaySettings,
    OperatorSettings,
    PairSettings,
    ServeSettings,
    Settings,
)


class ClientSettings(Settings):
    url: str = Field(default="http://127.0.0.1:8000", pattern="^https?://", description="The server's base.")
    model: str | None = Field(default=None, description="The model to ask. Default: the first that the server lists.")
    api_key: str | None = Field(default=None, description=f"Sent as a bearer token. Default: {API_KEY_VARIABLE}.")


class QuestionSettings(ClientSettings):
    question: str = Field(description="What to ask.")
    image: list[Path] = Field(default=[], description="A picture to show before the question. May be repeated.")
    video: list[Path] = Field(default=[], description="A video to show before the question.")
    low_detail: bool = Field(default=False, description="One tile for each picture, which is much quicker.")
    system: str | None = Field(default=None, description="A system message.")


class ExplainSettings(QuestionSettings):
    question: str = Field(default="", description="What would be asked.")
    request: Path | None = Field(default=None, description="A file with a whole chat request, in place of a question.")
    raw: bool = Field(default=False, description="Print the server's JSON.")


class ChatSettings(QuestionSettings):
    temperature: float = Field(default=0, description="0 always takes the most likely token.")
    max_tokens: PositiveInt | None = Field(default=None, description="The longest answer. Default: the context.")


class CheckSettings(ClientSettings):
    record: Path | None = Field(default=None, description="A file that gets the checks and their results.")
    against: Path | None = Field(default=None, description="A recorded file. Its checks are run again and compared.")
    checks: Path | None = Field(
        default=None,
        description="More checks to record: a YAML or JSON list as in rollout.checks, or a whole resource.",
    )
    tolerance: Tolerance = DEFAULT_TOLERANCE
    revision: str | None = Field(default=None, pattern="^[0-9a-z]+$", description="In a cluster, the revision to ask.")


class BenchSettings(ClientSettings):
    image: Path | None = Field(default=None, description="The picture to send. Default: a made-up one of 600x400.")
    text_only: bool = Field(default=False, description="Leave out the measures that need a picture.")
    streams: PositiveInt = Field(default=16, description="How many streams run side by side.")
    tokens: PositiveInt = Field(default=128, description="The length of each stream's answer.")
    rounds: PositiveInt = Field(default=3, description="Each figure is the median of this many; the pause, the worst.")
    output: Path | None = Field(default=None, description="A file that gets the figures as JSON.")


@dataclass(frozen=True)
class Command:
    summary: str
    settings: type[Settings]
    module: str  # imported only when the command runs, so that --help is instant
    positional: str | None = None
    is_service: bool = False  # its module has `running(settings)`; any other has `run(settings)`
    error_status: int = 1


COMMANDS = {
    "serve": Command(
        "Run gateway, decoder and encoder on this machine.", ServeSettings, "chiasm_cli.serve.supervisor", "model"
    ),
    "gateway": Command("Run the HTTP gateway alone.", GatewaySettings, "chiasm_gateway.main", is_service=True),
    "decoder": Command("Run one decoder.", DecoderSettings, "chiasm_decoder.main", "model", is_service=True),
    "encoder": Command("Run one vision encoder.", EncoderSettings, "chiasm_encoder.main", "model", is_service=True),
    "pair": Command("Run a decoder and its encoder, to share one GPU.", PairSettings, "chiasm_cli.serve.pair", "model"),
    "operator": Command("Run the Kubernetes operator.", OperatorSettings, "chiasm_operator.main"),
    "models": Command("List the architectures that can be served.", Settings, "chiasm_cli.models"),
    "chat": Command("Ask a question and stream the answer.", ChatSettings, "chiasm_cli.clients.chat", "question"),
    "explain": Command(
        "Show what the model would be given.", ExplainSettings, "chiasm_cli.clients.explain", "question"
    ),
    "check": Command(
        "Record a server's answers, or compare with them.", CheckSettings, "chiasm_cli.clients.check", error_status=2
    ),
    "bench": Command("Measure any OpenAI-compatible server.", BenchSettings, "chiasm_cli.clients.bench"),
}
