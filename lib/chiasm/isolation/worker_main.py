"""The main loop of a fork server and of every worker forked from it. It imports little, to keep forks cheap.

A message is a length followed by a pickle. The first message builds the process's target object, and each later one
calls a method of it. A length that arrives with a socket attached requests a fork instead, and is then the number of
bytes that the child may allocate.
"""

import ctypes
import gc
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from chiasm.errors import ChiasmError

LENGTH = struct.Struct("<Q")

_PR_SET_CHILD_SUBREAPER = 36
_STACK_BYTES = 64 * 2**20  # for libraries that recurse over their input


def _serve(connection: socket.socket) -> NoReturn:
    """Answers messages, and raises ConnectionError when the service closes the connection."""
    target = None
    while True:
        start, descriptors, _, _ = socket.recv_fds(connection, LENGTH.size, 1)
        [length] = LENGTH.unpack(start + _read(connection, LENGTH.size - len(start)))
        if descriptors:
            connection = _fork(connection, socket.socket(fileno=descriptors[0]), length)
            continue
        function, arguments = pickle.loads(_read(connection, length))
        if target is None:
            target = function(*arguments)
            gc.freeze()  # otherwise a collection in a child would copy every page that holds an object
            _send(connection, None)
        else:
            _send(connection, _result_or_error(function, target, *arguments))
        del arguments


def _fork(own: socket.socket, child_socket: socket.socket, max_bytes: int) -> socket.socket:
    """Forks, and returns the connection to serve from now on: `own` in the parent, `child_socket` in the child.

    If the fork fails, `child_socket` is closed, which tells the service.
    """
    is_child = False
    with suppress(OSError):
        is_child = os.fork() == 0
    if not is_child:
        child_socket.close()
        return own
    own.close()
    _set_soft_limit(resource.RLIMIT_DATA, psutil.Process().memory_info().data + max_bytes)
    with suppress(OSError):  # when the machine runs out of memory, the kernel should kill a worker before its service
        Path("/proc/self/oom_score_adj").write_text("1000")
    _send(child_socket, os.getpid())
    return child_socket


def _result_or_error(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function`, and returns its result or an exception that can be pickled."""
    try:
        return function(*arguments)
    except (ChiasmError, MemoryError) as error:
        return error.with_traceback(None)
    except Exception as error:
        traceback.print_exc()
        return ChiasmError(f"{type(error).__name__}: {error}")


def _read(connection: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return data


def _send(connection: socket.socket, value: Any) -> None:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    connection.sendall(LENGTH.pack(len(data)))
    connection.sendall(data)


def _set_soft_limit(kind: int, value: int) -> None:
    """Sets a soft resource limit, as far as the hard one allows."""
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _reap_children(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main() -> None:
    server = os.getpid()
    _set_soft_limit(resource.RLIMIT_CORE, 0)
    _set_soft_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    # Adopt workers that outlive the worker they were forked from.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, _reap_children)
    try:
        _serve(socket.socket(fileno=int(sys.argv[1])))
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    if os.getpid() == server:  # the service has exited, and a busy worker would not notice
        os.killpg(server, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
