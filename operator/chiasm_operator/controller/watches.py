"""Keeps the store current. kopf runs the watches, and has event handlers only, so it adds no finalizer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import kopf

from chiasm.cluster.kube import WATCH_SECONDS, Kube, KubeError
from chiasm.cluster.objects import Kind
from chiasm_operator.controller.cache import WATCHED, Store

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 300
_SETTLING_SECONDS = 2


class Watches:
    def __init__(self, kube: Kube, store: Store, namespace: str | None) -> None:
        self._kube = kube
        self._store = store
        self._namespace = namespace
        self._restarted = asyncio.Event()

    async def run(self, on_stop: Callable[[], Awaitable[None]]) -> None:
        """Until SIGTERM or SIGINT."""
        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True  # a Role allows no look at namespaces or CRDs
        settings.watching.server_timeout, settings.watching.client_timeout = WATCH_SECONDS, WATCH_SECONDS + 10
        settings.watching.reconnect_backoff = 1
        for kind, selector in WATCHED.items():
            group, _, version = kind.api_version.rpartition("/")
            kopf.on.event(group, version, kind.plural, id=kind.plural, registry=registry)(partial(self._see, kind))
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
            identity="chiasm",  # type: ignore[arg-type]  # or kopf looks up a user name that the pod lacks
            clusterwide=not self._namespace,
            namespaces=[self._namespace] if self._namespace else [],
        )

    async def keep_resyncing(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._restarted.wait(), _RESYNC_SECONDS)
            await asyncio.sleep(_SETTLING_SECONDS)
            self._restarted.clear()
            try:
                await self._store.resync(self._kube, self._namespace)
            except KubeError as error:
                log.warning("Cannot list the cluster's objects: %s", error)
                self._restarted.set()

    async def _see(self, kind: Kind, /, event: Any, **_: Any) -> None:
        (self._store.drop if event["type"] == "DELETED" else self._store.put)(kind, event["object"])
        if event["type"] is None:
            self._restarted.set()

    async def _log_in(self, **_: Any) -> kopf.ConnectionInfo:
        known = self._kube.configuration
        return kopf.ConnectionInfo(
            server=known.host,
            ca_path=known.ssl_ca_cert,
            insecure=not known.verify_ssl,
            token=(await self._kube.authorization() or "").partition(" ")[2] or None,
            certificate_path=known.cert_file,
            private_key_path=known.key_file,
            proxy_url=known.proxy,
        )
