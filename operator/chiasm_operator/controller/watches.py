"""Keeps the object cache current.

kopf runs the watches. It is given event handlers only, so it adds no finalizer.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import kopf

from chiasm.cluster.kube import WATCH_SECONDS, Kube, KubeError
from chiasm.cluster.objects import Kind
from chiasm_operator.controller.cache import WATCHED, ObjectCache

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 300
_SETTLING_SECONDS = 2


class Watches:
    def __init__(self, kube: Kube, cache: ObjectCache, namespace: str | None) -> None:
        self._kube = kube
        self._cache = cache
        self._namespace = namespace
        self._restarted = asyncio.Event()

    async def run(self, on_stop: Callable[[], Awaitable[None]]) -> None:
        """Watches until SIGTERM or SIGINT, and then calls `on_stop`."""
        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True  # a namespaced Role cannot list namespaces or CRDs
        settings.watching.server_timeout, settings.watching.client_timeout = WATCH_SECONDS, WATCH_SECONDS + 10
        settings.watching.reconnect_backoff = 1
        for kind, selector in WATCHED.items():
            group, _, version = kind.api_version.rpartition("/")
            kopf.on.event(group, version, kind.plural, id=kind.plural, registry=registry)(partial(self._on_event, kind))
            if selector:
                settings.watching.label_selectors[group, version, kind.plural] = selector
        kopf.on.login(registry=registry)(self._log_in)

        @kopf.on.cleanup(registry=registry)
        async def stop(**_: Any) -> None:
            await on_stop()

        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            identity="chiasm",  # type: ignore[arg-type]  # kopf's default needs a user name, which pods lack
            clusterwide=not self._namespace,
            namespaces=[self._namespace] if self._namespace else [],
        )

    async def keep_resyncing(self) -> None:
        """Lists everything again after a watch has restarted, and at intervals in any case."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._restarted.wait(), _RESYNC_SECONDS)
            await asyncio.sleep(_SETTLING_SECONDS)
            self._restarted.clear()
            try:
                await self._cache.resync(self._kube, self._namespace)
            except KubeError as error:
                log.warning("Cannot list the cluster's objects: %s", error)
                self._restarted.set()

    async def _on_event(self, kind: Kind, /, event: Any, **_: Any) -> None:
        if event["type"] == "DELETED":
            self._cache.drop(kind, event["object"])
        else:
            self._cache.put(kind, event["object"])
        if event["type"] is None:  # from the listing with which kopf begins a watch
            self._restarted.set()

    async def _log_in(self, **_: Any) -> kopf.ConnectionInfo:
        configuration = self._kube.configuration
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            token=(await self._kube.authorization() or "").partition(" ")[2] or None,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
            proxy_url=configuration.proxy,
        )
