"""`chiasm chat`: one question, and its answer as it is written."""

import re
import sys
from contextlib import aclosing

from rich.console import Console

from chiasm_cli.api import Api, Json, image_part, read_file, text_part
from chiasm_cli.commands import ChatSettings

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


async def run(settings: ChatSettings) -> None:
    pictures = [image_part(read_file(path), path.name, low_detail=settings.low_detail) for path in settings.image]
    messages: list[Json] = [{"role": "system", "content": settings.system}] if settings.system else []
    messages.append({"role": "user", "content": [*pictures, text_part(settings.question)]})

    has_begun, finish_reason = False, None
    async with Api.connect(settings) as api:
        chunks = api.stream_chat(messages, temperature=settings.temperature, max_tokens=settings.max_tokens)
        with Console(stderr=True).status("Waiting for the first token") as spinner:
            async with aclosing(chunks):
                async for chunk in chunks:
                    spinner.stop()
                    for choice in chunk["choices"]:
                        text = choice["delta"].get("content") or ""
                        text = text if has_begun else text.lstrip()
                        has_begun, finish_reason = has_begun or bool(text), choice.get("finish_reason")
                        print(_printable(text), end="", flush=True)
    print()
    if finish_reason == "length":
        print("The answer was cut off at the token limit.", file=sys.stderr)


def _printable(text: str) -> str:
    """A model's words are never commands to the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text) if sys.stdout.isatty() else text
