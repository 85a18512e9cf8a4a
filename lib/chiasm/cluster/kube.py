"""Calls and watches the Kubernetes API server, with objects as plain JSON.

The `kubernetes` package finds the credentials and keeps them fresh. Its client and `Watch` are not used: the client
escapes emoji as surrogate pairs, which are invalid in the YAML of a server-side apply, and `Watch` neither lists again
after its history has expired nor reports the deletions that it missed.
"""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import aiohttp
import orjson
from kubernetes.aio import config
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from chiasm.cluster.objects import MANAGER, Key, Kind, key_of
from chiasm.documents import Json
from chiasm.errors import ChiasmError, StartupError

log = logging.getLogger(__name__)

WATCH_SECONDS = 120  # each watch is renewed after this, in case its connection has died silently
_CALL_SECONDS = 30
_PAGE_SIZE = 500
_LONGEST_EVENT = 16 * 2**20
_NOT_PLAIN_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_CONTENT_TYPES = {"APPLY": "application/apply-patch+yaml", "PATCH": "application/merge-patch+json"}

ChangeHandler: TypeAlias = Callable[[Mapping[Key, Json | None]], None]  # None stands for a deleted object


class KubeError(ChiasmError):
    """The API server returned an error, or could not be reached."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 if the API server gave no answer


class Kube:
    """A client for the API server. Open it with `connect`."""

    def __init__(self, session: aiohttp.ClientSession, configuration: Configuration) -> None:
        self.configuration = configuration
        self._session = session

    @classmethod
    @asynccontextmanager
    async def connect(cls) -> AsyncIterator["Kube"]:
        """Connects as the pod's ServiceAccount, or else with the kubeconfig that kubectl would use."""
        configuration = Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(configuration)
            else:
                await config.load_kube_config(client_configuration=configuration, persist_config=False)
        except (config.ConfigException, OSError) as error:
            raise StartupError(f"No Kubernetes cluster found. Run this in a pod, or set KUBECONFIG. {error}") from error
        connector = aiohttp.TCPConnector(ssl=RESTClientObject(configuration).ssl_context)
        async with aiohttp.ClientSession(connector=connector, read_bufsize=_LONGEST_EVENT) as session:
            yield cls(session, configuration)

    async def authorization(self) -> str | None:
        """Returns the current value of the Authorization header, if the cluster uses tokens."""
        header: str | None = await self.configuration.get_api_key_with_prefix("BearerToken")
        return header

    async def call(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        """Sends one request. The method APPLY is a forced server-side apply, and PATCH is a merge patch."""
        if body is not None:
            query["fieldManager"] = MANAGER
            if method == "APPLY":
                query["force"] = "true"
        async with self._request(method, path, body, query, _CALL_SECONDS) as response:
            return dict(orjson.loads(await response.read()))

    async def get(self, kind: Kind, key: Key) -> Json | None:
        try:
            return await self.call("GET", kind.path(*key))
        except KubeError as error:
            if error.status != 404:
                raise
            return None

    async def list(self, kind: Kind, namespace: str | None, selector: str) -> tuple[dict[Key, Json], str]:
        """Returns all matching objects, and the resourceVersion from which to watch them."""
        items: dict[Key, Json] = {}
        query = {"labelSelector": selector, "limit": str(_PAGE_SIZE)}
        while True:
            page = await self.call("GET", kind.path(namespace), None, **query)
            items |= {key_of(item): item for item in page["items"]}
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    @asynccontextmanager
    async def following(
        self, kind: Kind, namespace: str | None, selector: str, on_change: ChangeHandler
    ) -> AsyncIterator[None]:
        """Lists and then watches a kind in the background, as an informer does.

        The block is entered once `on_change` has been given every object. It then gets each change, including those
        that happened during an outage.
        """
        listed = asyncio.Event()
        task = asyncio.create_task(self._follow(kind, namespace, selector, on_change, listed))
        try:
            await listed.wait()
            yield
        finally:
            task.cancel()

    async def _follow(
        self, kind: Kind, namespace: str | None, selector: str, on_change: ChangeHandler, listed: asyncio.Event
    ) -> None:
        known: set[Key] = set()
        last_problem = ""
        while True:
            try:
                items, version = await self.list(kind, namespace, selector)
                on_change(dict.fromkeys(known) | items)  # a known object that is not listed has been deleted
                known, last_problem = set(items), ""
                listed.set()
                async for change, item in self._changes(kind.path(namespace), selector, version):
                    key = key_of(item)
                    if change == "DELETED":
                        known.discard(key)
                        on_change({key: None})
                    else:
                        known.add(key)
                        on_change({key: item})
            except Exception as error:  # if this loop ended, the gateway would never learn of another change
                if str(error) != last_problem:
                    log.warning("Cannot watch %s: %s", kind.plural, error, exc_info=not isinstance(error, KubeError))
                last_problem = str(error)
            await asyncio.sleep(1)

    async def _changes(self, path: str, selector: str, version: str) -> AsyncIterator[tuple[str, Json]]:
        """Yields (event type, object) for each change since `version`, until the server no longer has that history."""
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(WATCH_SECONDS)}
        while True:
            query |= {"labelSelector": selector, "resourceVersion": version}
            async with self._request("GET", path, None, query, WATCH_SECONDS + 10) as response:
                async for line in response.content:
                    event = orjson.loads(line)
                    if event["type"] == "ERROR":
                        return
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        yield event["type"], event["object"]

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Json | None, query: dict[str, str], seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": _CONTENT_TYPES.get(method, "application/json"), "User-Agent": MANAGER}
        if authorization := await self.authorization():
            headers["Authorization"] = authorization
        try:
            async with self._session.request(
                "PATCH" if method == "APPLY" else method,
                self.configuration.host.rstrip("/") + path,
                params=query,
                data=None if body is None else _encode(body),
                headers=headers,
                timeout=aiohttp.ClientTimeout(seconds, sock_connect=5),
                proxy=self.configuration.proxy,
                server_hostname=self.configuration.tls_server_name,
            ) as response:
                if not response.ok:
                    raise KubeError(_message(await response.read()), response.status)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise KubeError(f"The API server does not answer: {error or 'timed out'}") from error


def _encode(body: Json) -> bytes:
    """Serializes a body. The server parses an apply as YAML, which allows fewer unescaped characters than JSON."""
    return _NOT_PLAIN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", orjson.dumps(body).decode()).encode()


def _message(body: bytes) -> str:
    try:
        status: Any = orjson.loads(body)
        return str(status["message"])
    except (ValueError, KeyError, TypeError):
        return body[:300].decode(errors="replace").strip()
