"""Runs native libraries on clients' input in worker processes, so that a crash or a runaway fails only one request.

A thread cannot be killed, and its memory cannot be limited or reclaimed. So each job gets a process, forked in a few
milliseconds from a fork server that has the library loaded. This isolates faults, but is not a security boundary: a
worker runs as its service's user and can read the same files.
"""
