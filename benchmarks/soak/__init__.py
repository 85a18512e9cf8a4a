"""Mixed requests while replicas are killed and frozen. Each must equal its undisturbed result."""
