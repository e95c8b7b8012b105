"""Runs a model once and records what it did as a torch.fx graph."""
