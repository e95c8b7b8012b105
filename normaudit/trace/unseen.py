"""Tells real values from those that only hold the place of something that a dry run could not have."""

from __future__ import annotations

from typing import Any

from normaudit.findings import Gap


class Unseen:
    """The base of every placeholder. Its names start with an underscore, to leave all others to the script."""

    _gap: Gap | None = None  # why the real value is missing; None if there never was one, as for a guessed argument
    _loader: Any = None  # that it came from


def is_placeholder(value: Any) -> bool:
    return isinstance(value, Unseen)


def placeholders_in(value: Any) -> list[Unseen]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [found for item in value for found in placeholders_in(item)]
    return [value] if isinstance(value, Unseen) else []


def gap_in(value: Any) -> Gap | None:
    return next((found._gap for found in placeholders_in(value) if found._gap), None)


def holds_placeholder(value: Any) -> bool:
    """One that may stand for data. A float is a setting."""
    return any(not isinstance(found, float) for found in placeholders_in(value))
