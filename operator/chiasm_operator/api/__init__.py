"""The ModelDeployment resource: its spec, its CRD and the names of its children."""
