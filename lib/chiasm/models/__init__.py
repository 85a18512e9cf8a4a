"""Model files: which architectures are supported, and how a checkpoint is found, downloaded and read."""
