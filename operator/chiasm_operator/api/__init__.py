"""Declares the ModelDeployment resource: its spec, its CRD and the names of its child objects."""
