"""Which other models an edit inside one definition would change."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from normaudit.findings import AuditError
from normaudit.project.candidates import ModelFinder


def models_using(
    finder: ModelFinder, fixed: Collection[str], parts: Collection[str], file: Path, definition: str
) -> list[str]:
    """The top-level classes and factories that build on `definition` other than through a model being `fixed`.

    `parts` names the classes and functions that go into those models.
    """
    project = finder.project
    importers = [path for path in project.importers(file) if not project.is_test_file(path)]
    reached, waiting, others = {(file, definition)}, [(file, definition)], []
    while waiting and definition:
        home, name = waiting.pop()
        users = []
        for path in importers:
            outline = project.outline(path)
            if name in outline.words and (
                path == home or (name not in outline.definitions and home in project.closure(path))
            ):
                try:
                    makers = finder.makers(path)
                except AuditError:
                    continue
                users += [
                    (path, user) for user, node in makers.items() if user != name and name in outline.words_of(node)
                ]
        if not users and name not in (*fixed, *parts, definition):
            others.append(name)
        # What is built on the model being fixed changes with it, as it should.
        fresh = [user for user in users if user not in reached and name not in fixed]
        reached.update(fresh)
        waiting += fresh
    return sorted(others)
