"""Gives each test pod an address, and stands in for DNS and kube-proxy."""

import asyncio
import itertools
import os
import random
import subprocess
from contextlib import suppress

NODE_ADDRESS = "10.244.0.1"
SERVICE_RANGE = "10.96.0.0/16"
IN_HOLLOW_HOST = ("ip", "netns", "exec", "hollow")  # a server there answers at every hollow pod's address

_HOLLOW_ROUTE = "route add 10.245.0.0/16 via 10.244.255.1"
_HOSTS_BYTES = 2**14  # the hosts file is padded to this size, so that a reader never finds the file cut short


def ip(commands, *options):
    subprocess.run(["ip", *options, "-batch", "-"], input=commands.replace("; ", "\n"), text=True, check=True)


def create_bridge():
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    ip(
        f"link set lo up; link add pods address 02:00:00:00:00:01 type bridge; addr add {NODE_ADDRESS}/16 dev pods; "
        f"link set pods up; route add local {SERVICE_RANGE} dev lo; {_HOLLOW_ROUTE}"
    )
    _plug_in("hollow", "10.244.255.1", "route add local 10.245.0.0/16 dev lo")


def _plug_in(name, address, route):
    ip(f"netns add {name}; link add {name} type veth peer name eth0 netns {name}; link set {name} master pods up")
    own = f"link set lo up; addr add {address}/16 dev eth0; link set eth0 up"
    ip(f"{own}; route add default via {NODE_ADDRESS}; {route}", "-n", name)


class Network:
    def __init__(self, folder):
        self._folder = folder
        self._numbers = itertools.count(2)
        self._services, self._slices, self._proxies = {}, {}, {}
        self._namespaces = set()

    def attach(self):
        """Creates a network namespace for a pod, and returns its name and address."""
        name, address = self._next("10.244")
        _plug_in(name, address, _HOLLOW_ROUTE)
        return name, address

    def detach(self, name):
        ip(f"netns delete {name}")

    def hollow_address(self):
        return self._next("10.245")[1]

    def hosts_file(self, namespace):
        self._namespaces.add(namespace)
        self._write_hosts()
        return self._folder / f"hosts-{namespace}"

    def see_services(self, changes):
        self._services = {key: item for key, item in (self._services | changes).items() if item}
        wanted = {
            (service["spec"]["clusterIP"], port["port"]): (key, port.get("name"))
            for key, service in self._services.items()
            for port in service["spec"]["ports"]
            if service["spec"]["clusterIP"] != "None"
        }
        for address in self._proxies.keys() - wanted.keys():
            self._proxies.pop(address).cancel()
        for address in wanted.keys() - self._proxies.keys():
            self._proxies[address] = asyncio.create_task(self._proxy(address, *wanted[address]))
        self._write_hosts()

    def see_slices(self, changes):
        self._slices = {key: item for key, item in (self._slices | changes).items() if item}
        self._write_hosts()

    def _next(self, prefix):
        number = next(self._numbers)
        return f"pod{number}", f"{prefix}.{number // 250}.{number % 250 + 2}"

    def _endpoints(self, service, port_name=None):
        return [
            (endpoint["addresses"][0], port["port"])
            for key, item in self._slices.items()
            if (key.namespace, item["metadata"]["labels"]["kubernetes.io/service-name"]) == service
            for endpoint in item["endpoints"] or []
            for port in item["ports"]
            if endpoint["conditions"]["ready"] and port_name in (None, port["name"])
        ]

    def _write_hosts(self):
        for namespace in self._namespaces:
            lines = ["127.0.0.1 localhost"]
            for key, service in self._services.items():
                own = service["spec"]["clusterIP"]
                if key.namespace == namespace:
                    addresses = [address for address, _ in self._endpoints(key)] if own == "None" else [own]
                    lines += [f"{address} {key.name}" for address in addresses]
            descriptor = os.open(self._folder / f"hosts-{namespace}", os.O_WRONLY | os.O_CREAT)
            os.write(descriptor, "\n".join(lines).encode().ljust(_HOSTS_BYTES, b"\n"))
            os.close(descriptor)

    async def _proxy(self, address, service, port_name):
        async def forward(reader, writer):
            with suppress(OSError, IndexError):
                far_reader, far_writer = await asyncio.open_connection(
                    *random.choice(self._endpoints(service, port_name))
                )
                await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
            writer.close()

        async with await asyncio.start_server(forward, *address) as server:
            await server.serve_forever()


async def pipe(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**18):
            writer.write(data)
            await writer.drain()
    writer.close()
