"""Which chat template a decoder uses: the user's, the checkpoint's, or ours in its makers' layout."""

import json
from pathlib import Path

from chiasm.checkpoint import Checkpoint
from chiasm.errors import StartupError
from chiasm.output.formats import ToolSyntax
from chiasm.settings import DecoderOptions
from chiasm_decoder.template import ChatTemplate
from chiasm_decoder.vocabulary import Vocabulary


def read_source(checkpoint: Checkpoint, published: str | dict[str, str] | None, override: str | None) -> str:
    if override and ("{{" in override or "{%" in override):
        return override
    if override:
        try:
            return Path(override).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise StartupError(f"--chat-template is neither a template nor a UTF-8 file: {error}") from error
    # For a model with pictures the processor's template comes first, as it does in transformers.
    source = checkpoint.read_json("chat_template.json").get("chat_template") or published
    if isinstance(source, dict):
        source = source.get("default")
    vision = checkpoint.family.vision
    if not source and vision and vision.layout:
        return _makers_source(checkpoint, vision.layout)
    if not source and checkpoint.is_dummy:
        return _makers_source(checkpoint, "chatml")
    if not source:
        raise StartupError(f"{checkpoint.name} has no chat template. Give one with --chat-template.")
    return str(source)


def _makers_source(checkpoint: Checkpoint, layout: str) -> str:
    """A template of ours, after the settings from the config that it reads."""
    settings = {"style": checkpoint.config.get("template"), "language": checkpoint.text_config.get("model_type")}
    heading = "".join(f"{{% set {name} = {json.dumps(str(value))} %}}" for name, value in settings.items())
    return heading + (Path(__file__).with_name("layouts") / f"{layout}.jinja").read_text(encoding="utf-8")


def load_template(
    checkpoint: Checkpoint, vocabulary: Vocabulary, source: str, syntax: ToolSyntax | None, options: DecoderOptions
) -> ChatTemplate:
    """A template with no place for pictures is only the language model's, and gives way to the makers' layout."""
    vision, placement = checkpoint.family.vision, options.media_placement
    template = ChatTemplate(source, vocabulary, syntax, vision, placement)
    if not vision or not vision.layout or options.chat_template:
        return template
    makers = _makers_source(checkpoint, vision.layout)
    if template.places_pictures and source != makers:
        return template
    return ChatTemplate(makers, vocabulary, syntax, vision, "first" if placement == "model" else placement)
