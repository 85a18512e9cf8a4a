"""The gRPC service: it admits and prepares each request, hands it to the engine and streams its responses.

This package runs on the event loop. `response_stream` is where it exchanges commands and events with the engine thread.
"""
