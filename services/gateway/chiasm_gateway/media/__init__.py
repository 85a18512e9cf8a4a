"""Gets the bytes behind a request's media URLs."""
