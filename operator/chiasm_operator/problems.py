"""The real cause behind pods that are not ready."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from chiasm.cluster.objects import ROLE_LABEL, condition_of, is_leaving, is_ready, label
from chiasm.documents import Json

UNSCHEDULABLE = "Unschedulable"

_LONGEST_MESSAGE = 800
_WAITING_REASONS = {
    "ErrImagePull": "ImagePullFailed",
    "ImagePullBackOff": "ImagePullFailed",
    "ErrImageNeverPull": "ImagePullFailed",
    "InvalidImageName": "ImagePullFailed",
    "CreateContainerConfigError": "ContainerError",
    "CreateContainerError": "ContainerError",
    "RunContainerError": "ContainerError",
}
_OWN_WORDS = re.compile(r".*^chiasm \w+: (.*)", re.DOTALL | re.MULTILINE)  # as the command prints a failure


class Cause(NamedTuple):
    reason: str
    message: str


def find_problem(deployments: list[Json], pods: list[Json]) -> Cause | None:
    """The most telling one: a pod that cannot be placed may only be waiting for another's failure to end."""
    found = [
        Cause(reason, f"The {label(item, ROLE_LABEL)} {message.strip()[:_LONGEST_MESSAGE]}")
        for item in (*deployments, *pods)
        for reason, message in (_of_pod(item) if item["kind"] == "Pod" else _of_deployment(item))
    ]
    return min(found, key=lambda cause: (cause.reason == UNSCHEDULABLE, cause), default=None)


def _of_deployment(deployment: Json) -> Iterator[Cause]:
    if (failure := condition_of(deployment, "ReplicaFailure")).get("status") == "True":
        # Each try names another pod, which is no news.
        message = re.sub(r'pods "[^"]*" is ', "", failure.get("message", ""))
        yield Cause("PodsRefused", f"pods cannot be created: {message}")


def _of_pod(pod: Json) -> Iterator[Cause]:
    if is_ready(pod) or is_leaving(pod) or pod["status"].get("phase") in ("Failed", "Succeeded"):
        return
    if (scheduled := condition_of(pod, "PodScheduled")).get("reason") == UNSCHEDULABLE:
        yield Cause(UNSCHEDULABLE, f"cannot be scheduled: {scheduled.get('message', '')}")
    for container in (*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])):
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if reason := _WAITING_REASONS.get(waiting.get("reason")):
            action = f"pull {container['image']}" if reason == "ImagePullFailed" else "start its container"
            yield Cause(reason, f"cannot {action}: {waiting.get('message', waiting['reason'])}")
        elif ended and ended["exitCode"] and not container.get("ready"):
            yield _of_exit(ended)


def _of_exit(ended: Json) -> Cause:
    log_tail = ended.get("message", "").strip()
    if ended.get("reason") == "OOMKilled":
        return Cause("OutOfMemory", "was killed for lack of memory. Raise its resources.limits.memory.")
    if own := _OWN_WORDS.match(log_tail):
        return Cause(
            "OutOfMemory" if own[1].startswith("Not enough memory") else "LoadFailed", f"cannot start: {own[1]}"
        )
    last_line = log_tail.rpartition("\n")[2]
    return Cause("Crashed", f"exited with status {ended['exitCode']}{f': {last_line}' if last_line else '.'}")
