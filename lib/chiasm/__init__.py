"""What all of Chiasm's parts share: settings, the wire contract and gRPC plumbing. It imports no torch."""
