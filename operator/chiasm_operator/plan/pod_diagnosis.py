"""The real cause behind pods that are not ready."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from chiasm.cluster.objects import ROLE_LABEL, condition_of, is_leaving, is_ready, label
from chiasm.documents import Json

UNSCHEDULABLE = "Unschedulable"

_LONGEST_MESSAGE = 800
_PATIENCE = timedelta(seconds=60)  # with a first pull, and with a pod that should be gone
_EVICTION_NEWS = timedelta(minutes=15)  # an evicted pod may lie about for days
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


def find_eviction(pods: list[Json], now: datetime) -> Cause | None:
    """Why a node lately refused or threw out one of them."""
    for pod in pods:
        status = pod["status"]
        if status.get("phase") == "Failed" and "reason" in status:
            changes = [each.get("lastTransitionTime") for each in status.get("conditions", [])]
            last = max(filter(None, [pod["metadata"]["creationTimestamp"], *changes]))
            if now - datetime.fromisoformat(last) < _EVICTION_NEWS:
                words = f"{status['reason']}: {status.get('message', '')}"[:_LONGEST_MESSAGE]
                return Cause("Evicted", f"A node has stopped the {label(pod, ROLE_LABEL)}. {words}")
    return None


def is_over(pod: Json, now: datetime) -> bool:
    due = pod["metadata"].get("deletionTimestamp")  # the end of its grace period
    is_overdue = due is not None and now - datetime.fromisoformat(due) > _PATIENCE
    return is_overdue or pod["status"].get("phase") in ("Failed", "Succeeded")


def is_on_first_try(pod: Json, now: datetime) -> bool:
    """Whether it has failed only once, or is too new to have tried twice."""
    failures = max(map(_failures, _containers(pod)), default=0)
    is_new = now - datetime.fromisoformat(pod["metadata"]["creationTimestamp"]) < _PATIENCE
    return failures == 1 or (not failures and is_new)


def _failures(container: Json) -> int:
    state = container.get("state", {})
    is_down = state.get("terminated", {}).get("exitCode") or ("waiting" in state and container.get("lastState"))
    return int(container.get("restartCount", 0)) + bool(is_down)


def _containers(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _of_deployment(deployment: Json) -> Iterator[Cause]:
    if (failure := condition_of(deployment, "ReplicaFailure")).get("status") == "True":
        # Each try names another pod, which is no news.
        message = re.sub(r'pods "[^"]*" is ', "", failure.get("message", ""))
        yield Cause("PodsRefused", f"pods cannot be created: {message}")


def _of_pod(pod: Json) -> Iterator[Cause]:
    if is_ready(pod) or is_leaving(pod):
        return
    if (scheduled := condition_of(pod, "PodScheduled")).get("reason") == UNSCHEDULABLE:
        yield Cause(UNSCHEDULABLE, f"cannot be scheduled: {scheduled.get('message', '')}")
    for container in _containers(pod):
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
