"""`chiasm chat`: asks one question and streams the answer. Reasoning goes to standard error."""

import re
import sys
from contextlib import aclosing

from rich.console import Console

from chiasm.documents import Json
from chiasm.http_client import HttpClient, media_part, read_file, text_part
from chiasm_cli.commands import ChatSettings, QuestionSettings

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


async def run(settings: ChatSettings) -> None:
    messages, stderr = messages_for(settings), Console(stderr=True)
    has_reasoning, answer_has_begun, finish_reason = False, False, None
    async with HttpClient.connect(settings.url, settings.api_key, settings.model) as api:
        chunks = api.stream_chat(messages, temperature=settings.temperature, max_tokens=settings.max_tokens)
        with stderr.status("Waiting for the first token") as spinner:
            async with aclosing(chunks):
                async for chunk in chunks:
                    spinner.stop()
                    for choice in chunk["choices"]:
                        finish_reason = choice.get("finish_reason")
                        text = choice["delta"].get("content") or ""
                        if reasoning := choice["delta"].get("reasoning_content"):
                            has_reasoning = True
                            stderr.out(printable(reasoning), style="dim", highlight=False, end="")
                        if not answer_has_begun:
                            text = text.lstrip()
                            answer_has_begun = bool(text)
                            if answer_has_begun and has_reasoning:
                                stderr.out("\n\n", end="")
                        print(printable(text), end="", flush=True)
    print()
    if finish_reason == "length":
        print("The answer was cut off at the token limit.", file=sys.stderr)


def messages_for(settings: QuestionSettings) -> list[Json]:
    media = [
        media_part(read_file(path), path.name, kind, low_detail=settings.low_detail)
        for kind, paths in (("image", settings.image), ("video", settings.video))
        for path in paths
    ]
    messages: list[Json] = [{"role": "system", "content": settings.system}] if settings.system else []
    return [*messages, {"role": "user", "content": [*media, text_part(settings.question)]}]


def printable(text: str) -> str:
    """Escapes control characters when printing to a terminal, so that model output cannot send it commands."""
    if not sys.stdout.isatty() and not sys.stderr.isatty():
        return text
    return _CONTROL_CHARACTERS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
