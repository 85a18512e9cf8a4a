"""Turns the media URLs of a request into bytes: decodes data URLs, and downloads http and https URLs safely."""
