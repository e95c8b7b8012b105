"""Measures a model before and after a rewrite, and checks the one against the other."""
