"""The gRPC service, on the event loop: it prepares each request and streams its responses."""
