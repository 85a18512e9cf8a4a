"""Serves the static files of the playground, the chat page at `/`."""

from pathlib import Path

from aiohttp import web

FILES = {"/": "index.html", "/playground.js": "playground.js", "/playground.css": "playground.css"}  # by URL path

_FOLDER = Path(__file__).parent.parent / "playground"
_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}


async def serve_file(request: web.Request) -> web.FileResponse:
    return web.FileResponse(_FOLDER / FILES[request.path], headers=_HEADERS)
