"""The child's end of the socket between a service and its supervisor (`chiasm serve` or `chiasm pair`).

The service sends a heartbeat every second once it is ready, or else reports why it cannot start. It exits when the
other end closes, so even a supervisor that is killed leaves no process behind.
"""

import asyncio
import os
import socket
import threading
from contextlib import suppress

VARIABLE = "CHIASM_LIFELINE"  # "descriptor:name"
HEARTBEAT = b"\n"


class SupervisorChannel:
    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self._socket = socket.socket(fileno=descriptor)
        threading.Thread(target=self._exit_when_closed, daemon=True).start()

    @classmethod
    def inherit(cls) -> "SupervisorChannel | None":
        """Opens the channel that the supervisor passed to this process. Returns None if there is no supervisor."""
        descriptor, _, name = os.environ.pop(VARIABLE, "").partition(":")
        return cls(int(descriptor), name) if descriptor else None

    async def send_heartbeats(self) -> None:
        """Sends a heartbeat every second. It runs on the event loop, so the heartbeats stop if the loop hangs."""
        while True:
            with suppress(OSError):  # the supervisor is stopped, or has gone
                self._socket.send(HEARTBEAT, socket.MSG_DONTWAIT)
            await asyncio.sleep(1)

    def report_failure(self, message: str) -> None:
        self._socket.sendall(message.strip().encode(errors="replace"))

    def _exit_when_closed(self) -> None:
        with suppress(OSError):
            self._socket.recv(1)
        os._exit(1)
