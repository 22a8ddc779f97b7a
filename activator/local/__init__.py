"""Replicas that are processes on this machine."""
