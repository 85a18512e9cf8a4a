"""Which chat template a decoder uses: the user's, the checkpoint's, or ours in its makers' layout."""

import json
from dataclasses import dataclass
from pathlib import Path

from chiasm.errors import StartupError
from chiasm.models.checkpoint import Checkpoint
from chiasm.output.formats import ToolSyntax
from chiasm.settings import DecoderOptions
from chiasm.v1.decoder_pb2 import Chat
from chiasm_decoder.prompt.chat_template import ChatTemplate
from chiasm_decoder.tokenizer.tokenizer import Vocabulary


@dataclass(frozen=True)
class Templates:
    """A model's templates. As in transformers, a chat with tools takes `tool_use` if there is one."""

    default: ChatTemplate
    tool_use: ChatTemplate | None = None

    @property
    def all(self) -> list[ChatTemplate]:
        return [self.default, self.tool_use] if self.tool_use else [self.default]

    def for_chat(self, chat: Chat) -> ChatTemplate:
        return self.tool_use if chat.tools and self.tool_use else self.default


def read_sources(checkpoint: Checkpoint, override: str | None) -> dict[str, str]:
    """The text of the template named "default", and of "tool_use" if there is one."""
    if override and ("{{" in override or "{%" in override):
        return {"default": override}
    if override:
        try:
            return {"default": Path(override).expanduser().read_text(encoding="utf-8-sig")}
        except (OSError, ValueError) as error:
            raise StartupError(f"--chat-template is neither a template nor a UTF-8 file: {error}") from error
    published = _published_sources(checkpoint)
    sources = {name: published[name] for name in ("default", "tool_use") if published.get(name)}
    vision = checkpoint.family.vision
    if "default" in sources:
        return sources
    if vision and vision.layout:
        return {"default": _makers_source(checkpoint, vision.layout)}
    if checkpoint.is_dummy:
        return {"default": _makers_source(checkpoint, "chatml")}
    raise StartupError(f"{checkpoint.name} has no chat template. Give one with --chat-template.")


def _published_sources(checkpoint: Checkpoint) -> dict[str, str]:
    """By name. As in transformers, the processor's come before files, and files before the tokenizer's config."""

    def listed_in(file_name: str) -> dict[str, str]:
        listed = checkpoint.read_json(file_name).get("chat_template") or {}
        if isinstance(listed, list):
            return {entry["name"]: entry["template"] for entry in listed}
        return listed if isinstance(listed, dict) else {"default": listed}

    paths = {
        "default": checkpoint.folder / "chat_template.jinja",
        "tool_use": checkpoint.folder / "additional_chat_templates" / "tool_use.jinja",
    }
    try:
        files = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items() if path.is_file()}
        in_config = {} if "default" in files else listed_in("tokenizer_config.json")
        return in_config | files | listed_in("chat_template.json")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartupError(f"Cannot read the chat templates of {checkpoint.name}: {error!r}") from error


def _makers_source(checkpoint: Checkpoint, layout: str) -> str:
    """A template of ours, after the settings from the config that it reads."""
    settings = {"style": checkpoint.config.get("template"), "language": checkpoint.text_config.get("model_type")}
    heading = "".join(f"{{% set {name} = {json.dumps(str(value))} %}}" for name, value in settings.items())
    return heading + (Path(__file__).with_name("layouts") / f"{layout}.jinja").read_text(encoding="utf-8")


def load_templates(
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    sources: dict[str, str],
    syntax: ToolSyntax | None,
    options: DecoderOptions,
) -> Templates:
    """A template with no place for pictures is only the language model's, and gives way to the makers' layout."""
    vision, placement = checkpoint.family.vision, options.media_placement

    def load(name: str) -> ChatTemplate:
        template = ChatTemplate(sources[name], vocabulary, syntax, vision, placement, needs_tools=name == "tool_use")
        if not vision or not vision.layout or options.chat_template:
            return template
        makers = _makers_source(checkpoint, vision.layout)
        if template.places_pictures and sources[name] != makers:
            return template
        return ChatTemplate(makers, vocabulary, syntax, vision, "first" if placement == "model" else placement)

    return Templates(load("default"), load("tool_use") if "tool_use" in sources else None)
