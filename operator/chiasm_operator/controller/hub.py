"""Resolves a Hub branch or tag to a commit, with the same mirror, proxy, CA and token that the pods will use."""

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
from chiasm_operator.plan.tasks import ResolvedCommit

_PUBLIC_HUB = "https://huggingface.co"
_TIMEOUT = aiohttp.ClientTimeout(30, sock_connect=10)
_LONGEST_CONFIG = 2**20
_HINTS = {
    401: "Check model.source. A private or gated model needs model.tokenSecret.",
    403: "Check model.source, and that the token may read that repository.",
    404: "Check model.source and model.revision.",
}


async def look_up_commit(kube: Kube, namespace: str, spec: Spec) -> ResolvedCommit:
    """Fetches the model's config.json, whose reply names the commit. The config tells whether it takes media."""
    model, hub = spec.model, spec.model.hub or Hub()
    endpoint, ref = (hub.mirror or _PUBLIC_HUB).rstrip("/"), model.revision or "main"
    trust = await _ssl_context(kube, namespace, hub.ca_config_map) if hub.ca_config_map else True
    headers = {}
    if model.token_secret:
        token = base64.b64decode(await _read_key(kube, objects.SECRET, namespace, model.token_secret))
        headers["Authorization"] = f"Bearer {token.decode(errors='replace').strip()}"
    url = f"{endpoint}/{model.hub_name}/resolve/{quote(ref, safe='')}/config.json"
    failure = f"Cannot look up {model.source} at {ref} on the Hub"
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT) as session,
            session.get(url, headers=headers, proxy=hub.proxy, ssl=trust) as response,
        ):
            # Errors never quote the reply: the resource's author chose the server, and could read it in the status.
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
    return ResolvedCommit(commit, _takes_media(config, spec))


def _takes_media(config: bytes, spec: Spec) -> bool | None:
    """Tells whether the model needs an encoder. Returns None for a bad config, which the decoder will report."""
    try:
        family = FAMILIES[json.loads(config)["model_type"]]
    except (ValueError, KeyError, TypeError):
        return None
    return bool(DecoderOptions.model_validate({"limit_mm_per_prompt": spec.media_limits}).media_limits(family))


async def _ssl_context(kube: Kube, namespace: str, source: CaConfigMap) -> ssl.SSLContext:
    certificates = await _read_key(kube, objects.CONFIG_MAP, namespace, source)
    try:
        # `ssl` accepts only ASCII, and a bundle's comments may have other characters.
        return ssl.create_default_context(cadata=certificates.encode("ascii", "ignore").decode() or " ")
    except (ssl.SSLError, ValueError) as error:
        raise ChiasmError(f"The key {source.key} of the ConfigMap {source.name} holds no PEM certificate.") from error


async def _read_key(kube: Kube, kind: Kind, namespace: str, source: TokenSecret | CaConfigMap) -> str:
    item = await kube.get(kind, Key(namespace, source.name))
    if item is None:
        raise ChiasmError(f"The {kind.name} {source.name} does not exist.")
    if source.key not in item.get("data", {}):
        raise ChiasmError(f"The {kind.name} {source.name} has no key {source.key}.")
    return str(item["data"][source.key])
