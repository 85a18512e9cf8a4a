"""The encoder service: decodes images and videos, computes their token layout, and runs the vision tower."""
