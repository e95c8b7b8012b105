"""Turns results into text, JSON, CI formats and HTML."""
