"""Stands in for the kubelet: runs each pod that is scheduled to it, probes it, and reports its status."""

import asyncio
import signal
from contextlib import suppress

import aiohttp
import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from kubernetes.utils.quantity import parse_quantity

from chiasm.cluster.kube import KubeError
from chiasm.cluster.objects import POD, is_leaving, key_of
from tests.support.cluster.container import ConfigError, build_command

NAME = "test-node"

_RESTART_DELAY = 20  # seconds, after exit status 1; a container that was killed is restarted at once


class Node:
    def __init__(self, kube, network, folder, images):
        self.pods = {}  # by uid, also those that have ended
        self.kube = kube
        self.network = network
        self.folder = folder
        self.images = images

    async def register(self):
        room = {"cpu": "64", "memory": "256Gi", "pods": "1000", "nvidia.com/gpu": "1", "example.com/card": "1"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        await self.kube.call("POST", "/api/v1/nodes", {"metadata": {"name": NAME}, "status": status})
        await self.kube.call("PATCH", f"/api/v1/nodes/{NAME}", {"spec": {"taints": None}})

    def see_pods(self, changes):
        for key, pod in changes.items():
            if pod and pod["spec"].get("nodeName") == NAME and pod["metadata"]["uid"] not in self.pods:
                self.pods[pod["metadata"]["uid"]] = Pod(self, pod)
            if not pod or is_leaving(pod):
                for running in filter(lambda each: each.key == key, self.pods.values()):
                    running.stop(pod["metadata"]["deletionGracePeriodSeconds"] if pod else 0)


class Pod:
    def __init__(self, node, pod):
        self.key, self.labels = key_of(pod), pod["metadata"]["labels"]
        self.folder = node.folder / pod["metadata"]["uid"]
        self.folder.mkdir()
        self.log_file = self.folder / "log"
        self.log_file.touch()
        self.is_ready = False
        self.restarts = 0
        self._node, self._pod = node, pod
        [self._container] = pod["spec"]["containers"]
        self._netns = self._address = self._process = self._ending = None
        self._last_state = {}
        self._life = asyncio.create_task(self._live())

    @property
    def process(self):
        """The container's first process, while it runs."""
        with suppress(psutil.Error, IndexError):
            if self._process and self._process.returncode is None:
                return psutil.Process(self._process.pid).children()[0]
        return None

    @property
    def has_ended(self):
        return self._ending is not None and self._ending.done()

    def signal(self, number):
        with suppress(psutil.Error, AttributeError):
            self.process.send_signal(number)

    def stop(self, grace):
        self._ending = self._ending or asyncio.create_task(self._end(grace))

    async def _live(self):
        image = self._node.images.get(self._container["image"])
        if image is None:
            waiting = {"reason": "ErrImagePull", "message": "manifest unknown"}
            return await self._report({"waiting": waiting})
        if image.is_hollow:
            self._address, self.is_ready = self._node.network.hollow_address(), True
            return await self._report({"running": {}})
        self._netns, self._address = self._node.network.attach()
        while True:
            try:
                hosts = self._node.network.hosts_file(self.key.namespace)
                command = await build_command(self._node.kube, self._pod, image, self.folder, hosts)
            except (ConfigError, KubeError) as error:
                await self._report({"waiting": {"reason": "CreateContainerConfigError", "message": str(error)}})
                await asyncio.sleep(1)
                continue
            self._last_state, self.is_ready = {"terminated": await self._run(command)}, False
            await self._report({"waiting": {"reason": "CrashLoopBackOff"}})
            await asyncio.sleep(_RESTART_DELAY if self._last_state["terminated"]["exitCode"] == 1 else 0)
            self.restarts += 1

    async def _run(self, command):
        with self.log_file.open("a") as log:
            start = log.tell()
            self._process = await asyncio.create_subprocess_exec(
                "ip", "netns", "exec", self._netns, *command, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log
            )
        await self._report({"running": {}})
        probing, out_of_memory = asyncio.create_task(self._probe()), asyncio.create_task(self._limit_memory())
        try:
            code = await self._process.wait()
            ended = {"exitCode": code, "reason": "OOMKilled" if out_of_memory.done() else "Error"}
        finally:
            probing.cancel()
            out_of_memory.cancel()
        if self._container["terminationMessagePolicy"] == "FallbackToLogsOnError":
            ended["message"] = self.log_file.read_bytes()[start:][-2048:].decode(errors="replace")
        return ended

    async def _limit_memory(self):
        limit = parse_quantity(self._container["resources"].get("limits", {}).get("memory", "1Pi"))
        while True:
            with suppress(psutil.Error, AttributeError):
                if self.process.memory_info().rss > limit:
                    return self.signal(signal.SIGKILL)
            await asyncio.sleep(1)

    async def _probe(self):
        async def follow(probe):
            failures = 0
            while True:
                failures = 0 if await self._passes(probe) else failures + 1
                if not failures or failures >= probe["failureThreshold"]:
                    yield not failures
                await asyncio.sleep(probe["periodSeconds"])

        async def keep_alive():
            async for is_alive in follow(self._container["livenessProbe"]):
                if not is_alive:
                    self.signal(signal.SIGKILL)

        if not await anext(follow(self._container["startupProbe"])):
            self.signal(signal.SIGKILL)
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(keep_alive())
            async for is_ready in follow(self._container["readinessProbe"]):
                if is_ready != self.is_ready:
                    self.is_ready = is_ready
                    await self._report({"running": {}})

    async def _passes(self, probe):
        with suppress(grpc.RpcError, aiohttp.ClientError, TimeoutError):
            if "grpc" in probe:
                target = f"{self._address}:{probe['grpc']['port']}"
                async with grpc.aio.insecure_channel(target, [("grpc.use_local_subchannel_pool", 1)]) as channel:
                    request = health_pb2.HealthCheckRequest(service=probe["grpc"].get("service"))
                    reply = await health_pb2_grpc.HealthStub(channel).Check(request, timeout=probe["timeoutSeconds"])
                return reply.status == reply.SERVING
            ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
            url = f"http://{self._address}:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
            async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(probe["timeoutSeconds"])) as response:
                return response.ok
        return False

    async def _report(self, state):
        container = {"name": self._container["name"], "image": self._container["image"], "imageID": ""}
        container |= {
            "state": state,
            "lastState": self._last_state,
            "ready": self.is_ready,
            "restartCount": self.restarts,
        }
        conditions = {"PodScheduled": True, "ContainersReady": self.is_ready, "Ready": self.is_ready}
        status = {
            "phase": "Running" if "running" in state or self._last_state else "Pending",
            "conditions": [{"type": kind, "status": str(holds)} for kind, holds in conditions.items()],
            "containerStatuses": [container],
            **({"podIP": self._address, "podIPs": [{"ip": self._address}]} if self._address else {}),
        }
        await self._call_with_retries("PATCH", POD.path(*self.key, "status"), {"status": status})

    async def _end(self, grace):
        self._life.cancel()
        await asyncio.wait([self._life])
        if self._process:
            self.signal(signal.SIGTERM)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), grace)
            self.signal(signal.SIGKILL)
            await self._process.wait()
        self.is_ready = False
        if self._netns:
            self._node.network.detach(self._netns)
        await self._call_with_retries("DELETE", POD.path(*self.key), {"gracePeriodSeconds": 0})

    async def _call_with_retries(self, method, path, body):
        while True:
            try:
                return await self._node.kube.call(method, path, body)
            except KubeError as error:
                if error.status == 404:
                    return None
                assert error.status != 422, error
                await asyncio.sleep(0.5)
