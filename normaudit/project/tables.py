"""Checks the `[models]` tables of the settings against the project."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Iterator

from normaudit.catalogue import STALE_SETTING
from normaudit.findings import Finding, Location
from normaudit.project.config import Config
from normaudit.project.index import Project


def unmatched_tables(config: Config, projects: Iterable[Project], targets: Collection[str]) -> Iterator[Finding]:
    """A table for a name that no file has, as after a typing mistake or a renaming, would silently do nothing."""
    outlines = [
        outline for project in projects if config.folder.is_relative_to(project.root) for outline in project.readable
    ]
    for where, name in config.models:
        files = [outline for outline in outlines if where in ("", str(outline.path))]
        if name and name not in targets and files and not any(name in outline.words for outline in files):
            path = config.folder / config.source
            lines = enumerate(path.read_text("utf-8-sig").splitlines(), 1)
            known = [found for outline in files for found in outline.defined_names]
            nearest = "".join(f", perhaps to {match}" for match in difflib.get_close_matches(name, known, 1))
            yield Finding(
                STALE_SETTING,
                "warning",
                f"no model is called {name}, so these settings are not used",
                f"correct the name{nearest}, or remove the table",
                Location(str(path), next((number for number, text in lines if name in text), 1)),
            )
