"""Blocking clients. Their bodies are made beforehand and their replies thrown away, so that they take little time."""

import http.client
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Self
from urllib.parse import urlsplit

import orjson

from chiasm.documents import Json

CHAT = "/v1/chat/completions"
LEFT = "left"


@dataclass(frozen=True)
class Call:
    body: bytes  # empty for a connection that sends half its headers
    path: str = CHAT
    leaves_after: float | None = None  # in seconds

    @classmethod
    def of(cls, body: Json, path: str = CHAT, leaves_after: float | None = None) -> Self:
        """It shares no cache with any other call."""
        salt = {"cache_salt": secrets.token_hex(4)} if "tokenize" not in path else {}
        return cls(orjson.dumps(body | salt), path, leaves_after)


def send_together(url: str, calls: list[Call]) -> Counter[str]:
    """Returns how often each status came. An error inside a stream counts as 200."""
    with ThreadPoolExecutor(len(calls)) as threads:
        return Counter(threads.map(lambda call: _send(url, call), calls))


def _send(url: str, call: Call) -> str:
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        if not call.body:
            connection.send(f"POST {call.path} HTTP/1.1\r\n".encode())
            return "dropped" if connection.sock.recv(1) == b"" else "answered"
        with suppress(ConnectionError):  # a refusal may come before the body's end
            connection.request("POST", call.path, call.body)
        if call.leaves_after is not None:
            time.sleep(call.leaves_after)
            return LEFT
        response = connection.getresponse()
        while response.read(2**20):
            pass
        return str(response.status)


class Bystander(ExitStack):
    """Reads a stream of text for as long as its block runs, and notes when each chunk comes."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._streams: list[list[float]] = []
        self._is_flowing, self._is_over = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        reading = self.enter_context(ThreadPoolExecutor(1)).submit(self._read)
        self.callback(reading.result)
        self.callback(self._is_over.set)
        while not (self._is_flowing.wait(0.1) or reading.done()):
            pass
        return self

    @property
    def longest_pause(self) -> float:
        return max(later - earlier for times in self._streams for earlier, later in pairwise(times))

    def _read(self) -> None:
        # Each new stream must get in ahead of a queue. Priority does nothing for one that is running.
        body: Json = {"messages": [{"role": "user", "content": "Count."}], "priority": -1}
        body |= {"stream": True, "ignore_eos": True, "max_tokens": 1000, "temperature": 0}
        while not self._is_over.is_set():
            with closing(http.client.HTTPConnection(urlsplit(self._url).netloc)) as connection:
                connection.request("POST", CHAT, orjson.dumps(body))
                response, times = connection.getresponse(), list[float]()
                self._streams.append(times)
                for line in response:
                    if response.status != 200 or line.startswith(b'data: {"error"'):
                        raise RuntimeError(f"The bystander's stream failed: {line.decode()}")
                    times.append(time.monotonic())
                    self._is_flowing.set()
                    if self._is_over.is_set():
                        break
