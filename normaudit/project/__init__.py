"""Reads a project's source and configuration without running it or importing torch."""
