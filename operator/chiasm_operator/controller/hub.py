"""Pins a branch or tag to a commit, by the same route and with the same credentials as the pods will use."""

import base64
import json
import re
import ssl
from urllib.parse import quote

import aiohttp

from chiasm.cluster import objects
from chiasm.cluster.kube import Kube
from chiasm.cluster.objects import Key, Kind
from chiasm.errors import ChiasmError
from chiasm.models.registry import FAMILIES
from chiasm.settings import DecoderOptions
from chiasm_operator.api.spec import CaConfigMap, Hub, Spec, TokenSecret
from chiasm_operator.plan.tasks import Pin

_PUBLIC_HUB = "https://huggingface.co"
_TIMEOUT = aiohttp.ClientTimeout(30, sock_connect=10)
_LONGEST_CONFIG = 2**20
_HINTS = {
    401: "Check the name; a private or gated model needs model.tokenSecret.",
    403: "Check the name, and that the token may read it.",
    404: "Check the name and the revision.",
}


async def look_up(kube: Kube, namespace: str, spec: Spec) -> Pin:
    model, hub = spec.model, spec.model.hub or Hub()
    endpoint, ref = (hub.mirror or _PUBLIC_HUB).rstrip("/"), model.revision or "main"
    headers, trust = {}, True if not hub.ca_config_map else await _authorities(kube, namespace, hub.ca_config_map)
    if model.token_secret:
        token = base64.b64decode(await _read(kube, objects.SECRET, namespace, model.token_secret))
        headers["Authorization"] = f"Bearer {token.decode(errors='replace').strip()}"
    url = f"{endpoint}/{model.hub_name}/resolve/{quote(ref, safe='')}/config.json"
    failure = f"{model.source} at {ref} cannot be looked up"
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT) as session,
            session.get(url, headers=headers, proxy=hub.proxy, ssl=trust) as response,
        ):
            # Nothing of a reply is repeated, because the resource's author chose where it comes from.
            if not response.ok:
                raise ChiasmError(f"{failure}: HTTP {response.status}. {_HINTS.get(response.status, '')}".strip())
            commit = next(
                filter(None, (each.headers.get("X-Repo-Commit") for each in (*response.history, response))), ""
            )
            config = b""
            while len(config) < _LONGEST_CONFIG and (piece := await response.content.readany()):
                config += piece
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reason = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
        raise ChiasmError(f"{failure}: {reason}. Set model.hub, or give a full commit as model.revision.") from error
    if not re.fullmatch("[0-9a-f]{40}", commit):
        raise ChiasmError(f"{failure}: the reply names no commit (X-Repo-Commit).")
    return Pin(commit, _takes_media(config, spec))


def _takes_media(config: bytes, spec: Spec) -> bool | None:
    """What is wrong with a config is for the decoder to say."""
    try:
        family = FAMILIES[json.loads(config)["model_type"]]
    except (ValueError, KeyError, TypeError):
        return None
    return bool(DecoderOptions.model_validate({"limit_mm_per_prompt": spec.media_limits}).media_limits(family))


async def _authorities(kube: Kube, namespace: str, source: CaConfigMap) -> ssl.SSLContext:
    certificates = await _read(kube, objects.CONFIG_MAP, namespace, source)
    try:
        # A bundle's comments need not be ASCII, which `ssl` insists on.
        return ssl.create_default_context(cadata=certificates.encode("ascii", "ignore").decode() or " ")
    except (ssl.SSLError, ValueError) as error:
        raise ChiasmError(f"The key {source.key} of the ConfigMap {source.name} holds no PEM certificate.") from error


async def _read(kube: Kube, kind: Kind, namespace: str, source: TokenSecret | CaConfigMap) -> str:
    item = await kube.get(kind, Key(namespace, source.name))
    if item is None:
        raise ChiasmError(f"The {kind.name} {source.name} does not exist.")
    if source.key not in item.get("data", {}):
        raise ChiasmError(f"The {kind.name} {source.name} has no key {source.key}.")
    return str(item["data"][source.key])
