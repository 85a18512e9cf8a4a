"""Kubernetes code that the operator and the gateway share."""
