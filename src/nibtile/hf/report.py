"""What a change to a model did, and what it left."""

import re
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """`print` it for a summary.

    Attributes:
        changed: for each changed module's name, what it now is.
        left: for each module that might have been changed and was not, the reason.
    """

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [*_grouped("changed", self.changed), *_grouped("left", self.left)]
        return "\n".join(lines) or "nothing to change"


def _grouped(verb: str, notes: dict[str, str]) -> list[str]:
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, note in notes.items():
        groups[re.sub(r"\b\d+\b", "*", name), note].append(name)
    return [
        f"{verb} {names[0] if len(names) == 1 else f'{pattern} ({len(names)})'}: {note}"
        for (pattern, note), names in groups.items()
    ]
