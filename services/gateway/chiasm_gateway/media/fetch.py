"""Gets the bytes behind a request's media URLs."""

import asyncio
import re
import socket
import string
from contextlib import suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from chiasm.errors import InvalidRequestError, UnavailableError
from chiasm.media import digest_of
from chiasm.net.admission import MemoryAccount
from chiasm.net.uploads import Files, is_large
from chiasm.settings import GatewayOptions
from chiasm.system.resources import MIB
from chiasm.tasks import gather_or_cancel
from chiasm.v1.common_pb2 import KIND_VIDEO
from chiasm_gateway.media.data_urls import is_data_url, read_data_url
from chiasm_gateway.media.ssrf import is_public
from chiasm_gateway.openai.to_grpc import Link

_MAX_REDIRECTS = 5
_MAX_URL_CHARACTERS = 8192
_LOOKUP_SECONDS = 1
_ORIGIN = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]*:)?//[^/?#]*")
_HEADERS = {"User-Agent": f"chiasm/{version('chiasm')}", "Accept": "image/*, video/*, */*;q=0.5"}


class _RefusedError(Exception):
    """The reason, to follow the link's place in a sentence. Being no OSError, aiohttp lets it through."""


class MediaFetch:
    """For one request. Its links are fetched side by side, and share the limits on size and time."""

    def __init__(self, options: GatewayOptions, account: MemoryAccount) -> None:
        self._account = account
        self._options = options
        self._allowed_hosts = {_plain(URL.build(host=host.strip("[]"))) for host in options.allowed_media_domains}
        self._fetched_bytes = 0

    async def fill(self, links: list[Link]) -> Files:
        """Puts each small file into its `Media`. A large one is only named there, and is returned."""
        large = {}
        for link, data in zip(links, await gather_or_cancel(map(self._read, links)), strict=True):
            if is_data_url(link.url):  # the caller drops its text, which was counted twice with the body
                self._account.count(len(data) - 2 * len(link.url))
            if is_large(data):
                link.media.digest = await digest_of(data, "")
                large[link.media.digest] = data
            else:
                link.media.data = data
                self._account.count(len(data))  # as the decoder is sent it
        return large

    async def _read(self, link: Link) -> bytes:
        if is_data_url(link.url):
            return await read_data_url(link.url, link.place, is_video=link.media.kind == KIND_VIDEO)
        try:
            async with asyncio.timeout(self._options.media_timeout):
                return await self._download(link.url)
        except _RefusedError as error:
            reason = str(error)
        except TimeoutError:
            reason = f"was not fetched within {self._options.media_timeout:g} seconds (--media-timeout)"
        except aiohttp.ClientProxyConnectionError as error:
            raise UnavailableError(f"{link.place} could not be fetched: --media-proxy cannot be reached.") from error
        except aiohttp.ClientHttpProxyError as error:  # whose own text has the proxy's URL
            reason = f"could not be fetched: the proxy answered HTTP {error.status}"
        except (aiohttp.ClientError, ValueError) as error:
            reason = f"could not be fetched: {str(error)[:300].rstrip('.')}"
        raise InvalidRequestError(f"{link.place} {reason}.", param=link.place, code="invalid_image_url")

    async def _download(self, text: str) -> bytes:
        url, proxy = _as_written(text), self._options.media_proxy
        connector = aiohttp.TCPConnector(socket_factory=None if proxy else self._open_socket)
        async with aiohttp.ClientSession(connector=connector, headers=_HEADERS) as session:
            for _ in range(_MAX_REDIRECTS + 1):
                self._check(url)
                if proxy:
                    await self._check_addresses(url)
                async with session.get(url, allow_redirects=False, proxy=proxy) as response:
                    if response.status // 100 == 3 and "Location" in response.headers:
                        url = url.join(_as_written(response.headers["Location"]))
                    elif response.status == 200:
                        return await self._read_body(response)
                    else:
                        raise _RefusedError(f"could not be fetched: {url.host} answered HTTP {response.status}")
        raise _RefusedError(f"was redirected more than {_MAX_REDIRECTS} times")

    def _check(self, url: URL) -> None:
        if url.scheme not in ("http", "https") or not url.host:
            raise _RefusedError("must be an http, https or data URL")
        if self._allowed_hosts and _plain(url) not in self._allowed_hosts:
            raise _RefusedError(f"leads to {url.host}, which is not in --allowed-media-domains")

    def _open_socket(self, target: tuple[Any, ...]) -> socket.socket:
        """Sees the very address that is about to be dialled, whatever the name resolved to before."""
        family, kind, protocol, _, (address, *_) = target
        self._check_address(address)
        return socket.socket(family, kind, protocol)

    async def _check_addresses(self, url: URL) -> None:
        """A proxy resolves the name itself, so only what it resolves to here, if anything, can be checked."""
        if self._allowed_hosts:
            return
        host = _plain(url).partition("%")[0]
        try:  # with no thread and no DNS, so that a written address is checked however slow those are
            targets = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
        except socket.gaierror:
            targets = []
            with suppress(socket.gaierror, TimeoutError):
                async with asyncio.timeout(_LOOKUP_SECONDS):
                    targets = await asyncio.get_running_loop().getaddrinfo(host, None)
        for *_, (address, *_) in targets:
            self._check_address(str(address))

    def _check_address(self, address: str) -> None:
        if not self._allowed_hosts and not is_public(address):
            raise _RefusedError("leads to a private, loopback or link-local address; see --allowed-media-domains")

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        self._require_room(response.content_length or 0)
        pieces = []
        async for piece in response.content.iter_any():
            self._require_room(len(piece))
            self._account.reserve(len(piece))
            self._fetched_bytes += len(piece)
            pieces.append(piece)
        return await asyncio.to_thread(b"".join, pieces)  # which releases the GIL

    def _require_room(self, more: int) -> None:
        if (total := self._fetched_bytes + more) > (limit := self._options.max_media_mib) * MIB:
            raise _RefusedError(f"brings the media to {total} bytes, over the limit of {limit} MiB (--max-media-mib)")


def _as_written(text: str) -> URL:
    """A signature may cover the very spelling, so only what cannot be sent is escaped."""
    if len(text) > _MAX_URL_CHARACTERS:
        raise _RefusedError(f"is no data URL and has {len(text)} characters, over the limit of {_MAX_URL_CHARACTERS}")
    text = text.strip()
    origin = found[0] if (found := _ORIGIN.match(text)) else ""
    rest = quote(text.removeprefix(origin), safe=string.punctuation, errors="surrogateescape")
    return URL(f"{URL(origin)}{rest}", encoded=True)


def _plain(url: URL) -> str:
    return (url.raw_host or "").rstrip(".").lower()
