"""Runs native libraries on clients' input in worker processes, where a crash or a runaway costs one request.

A thread cannot be killed, and its memory cannot be limited or taken back. So each job gets a process, forked in a few
milliseconds from a fork server that has the library loaded. This isolates faults, and is no security boundary: a worker
has its service's user and files.
"""
