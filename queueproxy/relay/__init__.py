"""Moves HTTP messages between callers and apps, for both programs."""
