"""Measures a model: statistics of each call, and experiments that run it again with something changed."""
