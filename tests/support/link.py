"""A TCP link to a local port, which can be cut so that neither end is told."""

import socket
import threading
from contextlib import ExitStack, suppress


class Link(ExitStack):
    def __init__(self, port):
        super().__init__()
        self.is_cut = False
        self._far_port = port
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self.enter_context(self._listener.accept()[0])
                far = self.enter_context(socket.create_connection(("127.0.0.1", self._far_port)))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            while (data := source.recv(65536)) and not self.is_cut:
                target.sendall(data)
