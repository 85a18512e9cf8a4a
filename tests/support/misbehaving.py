"""The object in a worker process that does what a native library might."""

import ctypes
import os
import time


class Misbehaving:
    def __init__(self):
        self.kept = []

    def pid(self):
        return os.getpid()

    def echo(self, value):
        return value

    def crash(self):
        ctypes.string_at(0)

    def spin(self, seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            pass

    def hang(self):
        time.sleep(1000)

    def allocate(self, mib):
        self.kept += [b"x" * 2**20 for _ in range(mib)]
        self.spin(0.02)
        return len(self.kept)

    def allocate_at_once(self, mib):
        bytearray(mib * 2**20)
