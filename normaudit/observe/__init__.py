"""Watches a training script, dry or real, and writes down what it does. It changes nothing, and can be undone."""
