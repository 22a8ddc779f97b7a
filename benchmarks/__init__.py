"""Benchmarks and the chaos run. They drive both programs from outside and import neither."""
