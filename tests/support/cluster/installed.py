"""Starts a real control plane and the test node, and installs the chart with Helm."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack

import openai

from chiasm.cluster import objects
from chiasm.cluster.kube import Kube
from chiasm.cluster.objects import Key, Kind
from chiasm_kernels.cpu.kernel_cache import CACHE_DIRECTORY
from tests.support.cluster import hub, sandbox
from tests.support.cluster.container import ROOT, Image
from tests.support.cluster.control_plane import ControlPlane, run
from tests.support.cluster.network import Network, create_bridge
from tests.support.cluster.node import Node
from tests.support.processes import wait_until

CHART = ROOT / "charts/chiasm"
SYSTEM, MODELS = "chiasm-system", "models"
API_KEY = "second-key"
HOLLOW = "hollow:1"

_SLICE = Kind("EndpointSlice", "discovery.k8s.io/v1", "endpointslices")
_MODEL_PACKAGES = ("torch", "transformers", "numpy", "numba", "PIL", "av", "huggingface_hub", "safetensors", "jinja2")


class Cluster:
    def __init__(self):
        self.folder = folder = sandbox.folder()
        self.claim = folder / "checkpoints"  # what pvc://checkpoints holds
        self.downloads = folder / "downloads"
        self.resources = {}
        self.on_change = None  # called at each version of any resource
        self.hub = hub.Hub()
        kernels = CACHE_DIRECTORY.parent  # the host's compiled kernels, which the "quick" container images reuse
        for each in (self.claim, self.downloads, kernels):
            each.mkdir(parents=True, exist_ok=True)
        quick = Image({"NUMBA_CACHE_DIR": str(kernels), "OMP_NUM_THREADS": "1"}, [kernels])
        self.images = {"chiasm:0.1.0-cpu": Image(), "quick:1": quick, "quick:2": quick, HOLLOW: Image(is_hollow=True)}
        self.images["chiasm:0.1.0-control"] = Image(lacks=_MODEL_PACKAGES)

        create_bridge()
        self.control_plane = ControlPlane(folder)
        self.kubectl = self.control_plane.kubectl
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        for namespace in (SYSTEM, MODELS):
            labels = {"pod-security.kubernetes.io/enforce": "restricted"}
            self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}})
        self.notes = self.helm("install").stdout
        self.control_plane.start_controllers()
        self._await(self._start_node())
        self._add_storage()
        self.wait_for_chart()

    def helm(self, verb, *arguments, **options):
        return run("helm", verb, "chiasm", CHART, "--namespace", SYSTEM, *arguments, **options)

    def upgrade(self, *settings):
        self.helm("upgrade", "--reuse-values", *(f"--set={setting}" for setting in settings))
        self.wait_for_chart()

    def wait_for_chart(self):
        result = self.kubectl("-n", SYSTEM, "rollout", "status", "deployment", "--timeout=120s", check=False)
        assert not result.returncode, self.report()

    def require_keys(self):
        keys = f"--from-literal=api-keys=first-key\n{API_KEY}\n"
        self.kubectl("-n", SYSTEM, "create", "secret", "generic", "keys", keys)
        return "gateway.apiKeys.secretName=keys"

    def apply(self, *items, **options):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return self.kubectl("-n", MODELS, "apply", "-f", "-", stdin=listed, **options)

    def call(self, method, path, body=None, **query):
        return self._await(self.kube.call(method, path, body, **query))

    def get(self, kind, name, namespace=MODELS):
        return self._await(self.kube.get(kind, Key(namespace, name)))

    def list(self, kind, selector="", namespace=MODELS):
        return list(self._await(self.kube.list(kind, namespace, selector))[0].values())

    def pods(self, **labels):
        """Returns the running pods with these labels, each named without its prefix: role="decoder"."""
        wanted = labels.items()
        return [
            pod
            for pod in list(self.node.pods.values())
            if wanted <= {name.rpartition("/")[2]: value for name, value in pod.labels.items()}.items() and pod.process
        ]

    def address(self, service, namespace=MODELS):
        spec = wait_until(lambda: self.get(objects.SERVICE, service, namespace))["spec"]
        return f"{spec['clusterIP']}:{spec['ports'][0]['port']}"

    @property
    def url(self):
        return f"http://{self.address('chiasm-gateway', SYSTEM)}"

    def openai(self, **options):
        return openai.OpenAI(base_url=f"{self.url}/v1", **{"api_key": API_KEY, "max_retries": 0, **options})

    def report(self):
        """Returns the models' conditions and the pods' logs, for a failed test to print."""
        conditions = {str(key): item.get("status", {}).get("conditions") for key, item in self.resources.items()}
        pods = list(self.node.pods.values())
        logs = [f"--- {pod.key}\n{pod.log_file.read_text()[-2500:]}" for pod in pods if not pod.has_ended]
        return "\n".join([json.dumps(conditions, indent=1), *logs])

    def _await(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start_node(self):
        self._stack, network = AsyncExitStack(), Network(self.folder)
        self.kube = await self._stack.enter_async_context(Kube.connect())
        self.node = Node(self.kube, network, self.folder, self.images)
        await self.node.register()
        await self.hub.start()
        for kind, see in (
            (objects.SERVICE, network.see_services),
            (_SLICE, network.see_slices),
            (objects.POD, self.node.see_pods),
            (objects.MODEL_DEPLOYMENT, self._see_resources),
        ):
            await self._stack.enter_async_context(self.kube.following(kind, None, "", see))

    def _see_resources(self, changes):
        self.resources = {key: item for key, item in (self.resources | changes).items() if item}
        if self.on_change:
            self.on_change()

    def _add_storage(self):
        def item(kind, name, **content):
            return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **content}

        items = [
            item("Secret", "hub", stringData={"token": hub.TOKEN + "\n"}),
            item("ConfigMap", "hub", data={"ca.crt": self.hub.authority.cert_pem.bytes().decode()}),
        ]
        for folder in (self.claim, self.downloads):
            shared, size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}, {"storage": "1Gi"}
            volume = shared | {"capacity": size, "hostPath": {"path": str(folder)}}
            claim = shared | {"resources": {"requests": size}, "volumeName": folder.name}
            items += [
                item("PersistentVolume", folder.name, spec=volume),
                item("PersistentVolumeClaim", folder.name, spec=claim),
            ]
        self.apply(*items)
