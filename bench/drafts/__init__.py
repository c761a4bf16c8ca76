"""Benchmarks of speculative decoding with a draft model."""
