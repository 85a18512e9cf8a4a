"""A model's files: which architectures are served, and how a checkpoint is found, downloaded and read."""
