"""Holds requests until a replica is ready to take them."""
