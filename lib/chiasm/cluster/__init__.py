"""What the operator and the gateway both know of Kubernetes."""
