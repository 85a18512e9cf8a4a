"""Measures the operator's cost with many ModelDeployments, on the test cluster. `make bench-operator` runs it.

The pods run no process. One real decoder and encoder answer at all their addresses, so every check is really run.
"""

import argparse
import time
from collections import Counter
from typing import Any

from chiasm.cluster import objects
from chiasm.system.resources import MIB
from tests.support import tiny
from tests.support.cluster.installed import HOLLOW, MODELS, Cluster
from tests.support.cluster.models import resource
from tests.support.cluster.network import IN_HOLLOW_HOST
from tests.support.processes import Service, wait_until

IDLE_SECONDS = 120


def measure(cluster: Any, names: list[str]) -> dict[str, str]:
    def calls() -> list[Any]:
        return list(cluster.control_plane.calls_by("chiasm-operator"))

    def are_ready() -> bool:
        statuses = [each.get("status", {}) for each in cluster.resources.values()]
        return sum("active" in status and status["encoder"]["ready"] for status in statuses) == len(names)

    [operator] = [pod.process for pod in cluster.pods(component="operator")]
    gateway = cluster.pods(component="gateway")[0].process
    spec = {"model": {"source": "pvc://checkpoints/tiny"}, "image": HOLLOW, "encoder": {}}
    before, started, spent = len(calls()), time.monotonic(), cpu_seconds(operator)
    for name in names:
        cluster.call("POST", objects.MODEL_DEPLOYMENT.path(MODELS), resource(name, spec))
    wait_until(are_ready, 1800, 0.2)
    figures = {"Time until all are Ready": f"{time.monotonic() - started:.0f} s"}
    figures["Operator CPU time meanwhile"] = f"{cpu_seconds(operator) - spent:.1f} s"
    time.sleep(10)
    figures["API calls for each"] = f"{(len(calls()) - before) / len(names):.0f}"

    before, idle_since = len(calls()), [cpu_seconds(each) for each in (operator, gateway)]
    time.sleep(IDLE_SECONDS)
    idle = Counter("lease" if "/leases" in call["requestURI"] else call["verb"] for call in calls()[before:])
    figures[f"Idle API calls in {IDLE_SECONDS} s"] = ", ".join(
        f"{count} {kind}" for kind, count in sorted(idle.items())
    )
    for name, process, since in zip(("Operator", "Gateway"), (operator, gateway), idle_since, strict=True):
        share = (cpu_seconds(process) - since) / IDLE_SECONDS
        figures[f"{name} when idle"] = f"{process.memory_info().rss / MIB:.0f} MiB, {share:.1%} of a core"

    cluster.call("DELETE", objects.MODEL_DEPLOYMENT.path(MODELS))
    wait_until(lambda: not cluster.list(objects.POD), 600, 1)
    return figures


def cpu_seconds(process: Any) -> float:
    return float(sum(process.cpu_times()[:2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[20, 200])
    counts = parser.parse_args().counts
    cluster, names = Cluster(), [f"model-{number}" for number in range(max(counts))]
    flags = [tiny.save_vision_model(cluster.claim / "tiny"), "--host=", "--served-model-name", *names]
    with Service("pair", *flags, port=50051, prefix=IN_HOLLOW_HOST, ready_line="Serving chiasm.v1.Decoder"):
        columns = [measure(cluster, names[:count]) for count in counts]
    print(f"| ModelDeployments | {' | '.join(map(str, counts))} |\n|---|{'---|' * len(counts)}")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")


if __name__ == "__main__":
    main()
