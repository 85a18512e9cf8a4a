"""Watches the cluster, runs the planner and applies its plans."""
