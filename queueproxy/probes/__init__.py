"""Kubernetes probes: their fields, their checks and the order in which they run."""
