"""The library that Chiasm's services share: settings, gRPC stubs and helpers, and the client. It imports no torch."""
