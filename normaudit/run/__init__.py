"""Runs commands on files: plans the work, and has guarded worker processes do it."""
