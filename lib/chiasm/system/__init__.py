"""The process and its machine: memory, CPU cores, file descriptors and hang detection."""
