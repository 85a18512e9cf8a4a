"""The encoder service: decodes pictures, lays them out in tokens and runs the vision tower."""
