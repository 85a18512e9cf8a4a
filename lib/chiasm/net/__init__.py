"""gRPC between the services: calls, servers, replica pools, TLS and admission control."""
