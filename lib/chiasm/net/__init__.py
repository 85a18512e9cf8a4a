"""gRPC between the services: calls, servers, pools of replicas, TLS, and the limits on what is admitted."""
