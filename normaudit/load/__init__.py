"""Builds a model as its training script does, and works out what to call it with."""
