"""Runs the manual's examples against real servers, and checks the links and file names in all its pages.

An example is a fenced block that calls the HTTP API with `curl`, `chiasm chat`, `chiasm explain` or Python. A `json` or
`text` block directly below it is the reply that it must give. That reply may leave out keys of JSON objects, and `...`
inside one of its JSON strings stands for any text. test_client.py runs the gRPC examples.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.processes import CHIASM

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DEFAULT_URL = "http://127.0.0.1:8000"

BLOCK = re.compile(r"^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```$", re.MULTILINE | re.DOTALL)
CLIENT_COMMAND = re.compile(r"^(?:\.venv/bin/)?chiasm (chat|explain) ", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)\)")
# In backticks: a source file, or a folder, which ends with a slash.
SOURCE_PATH = re.compile(r"`(\w[\w/.-]*(?:\.py|\.proto|/))`")
FOLDERS_OF_CHECKPOINTS = {"additional_chat_templates/"}


class Example(NamedTuple):
    place: str
    language: str
    code: str
    reply: str | None


def find_examples(page):
    text = page.read_text()
    blocks = list(BLOCK.finditer(text))
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        language, code = block["language"], block["text"]
        calls_url = DEFAULT_URL in code and (language == "python" or code.startswith("curl "))
        if not calls_url and not CLIENT_COMMAND.match(code):
            continue
        is_adjacent = following and not text[block.end() : following.start()].strip()
        reply = following["text"] if is_adjacent and following["language"] in ("json", "text") else None
        line = text.count("\n", 0, block.start()) + 1
        yield Example(f"{page.name}:{line}", language, code, reply)


EXAMPLES = [example for page in PAGES for example in find_examples(page)]


def run(example, server):
    """Runs an example against the server, from the repository's root, and returns its standard output."""
    code = example.code.replace(DEFAULT_URL, server.url)
    if example.language == "python":
        command = [sys.executable, "-c", code]
    else:
        command = ["bash", "-ec", CLIENT_COMMAND.sub(rf"{CHIASM} \1 --url={server.url} ", code)]
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def shortened_like(shown, actual):
    """Returns `actual` without the keys that `shown` leaves out, and with `...` wherever that matches."""
    if isinstance(shown, dict) and isinstance(actual, dict):
        return {key: shortened_like(shown[key], actual[key]) for key in shown if key in actual}
    if isinstance(shown, list) and isinstance(actual, list) and len(shown) == len(actual):
        return list(map(shortened_like, shown, actual))
    if isinstance(shown, str) and isinstance(actual, str):
        pattern = ".*".join(map(re.escape, shown.split("...")))
        return shown if re.fullmatch(pattern, actual, re.DOTALL) else actual
    return actual


def summarize_stream(text):
    """Returns what a stream says, however it is split: a slow reader gets several tokens in one chunk."""
    *events, last = [line.removeprefix("data: ") for line in text.splitlines() if line]
    chunks = [json.loads(event) for event in events]
    choices = [chunk["choices"][0] for chunk in chunks]
    content = "".join(choice["delta"].get("content", "") for choice in choices)
    return {"first": chunks[0], "content": content, "finish_reason": choices[-1]["finish_reason"], "last": last}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.place)
def test_an_example_gives_the_reply_that_its_page_shows(example, smolvlm, reciter, tool):
    if example.code.startswith("curl "):
        tool("curl")
    output = run(example, reciter if '"model": "reciter"' in example.code else smolvlm)
    if example.reply is None:
        assert not example.code.startswith("curl "), "curl succeeds on an HTTP error too, so show its reply"
    elif example.reply.startswith("data: "):
        shown = summarize_stream(example.reply)
        assert shortened_like(shown, summarize_stream(output)) == shown
    elif example.reply.startswith("{"):
        shown = json.loads(example.reply)
        assert shortened_like(shown, json.loads(output)) == shown
    else:
        assert output.strip() == example.reply.strip()


def test_every_reply_belongs_to_an_example_that_is_run():
    for name in ("README.md", "docs/examples.md", "docs/reasoning-and-tools.md"):
        page = ROOT / name
        shown = [block["text"] for block in BLOCK.finditer(page.read_text()) if block["language"] in ("json", "text")]
        assert shown
        assert shown == [example.reply for example in find_examples(page) if example.reply]


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in LINK.findall(prose(page)):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in LINK.findall(prose(ROOT / "README.md"))}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


@pytest.fixture(scope="module")
def source_paths():
    """Every source file and folder, as a path from the repository's root with a leading slash."""
    paths = set()
    for top in ROOT.glob("[!.]*/"):
        for file in top.rglob("*"):
            # A folder that was moved may have left its compiled files behind.
            if file.is_file() and "__pycache__" not in file.parts:
                relative = file.relative_to(ROOT)
                paths.add(f"/{relative}")
                paths.update(f"/{folder}/" for folder in relative.parents)
    return paths


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page, source_paths):
    """A page may name a file by the end of its path, such as `engine/scheduler.py`."""
    names = set(SOURCE_PATH.findall(prose(page))) - FOLDERS_OF_CHECKPOINTS
    assert [name for name in sorted(names) if not any(path.endswith(f"/{name}") for path in source_paths)] == []
