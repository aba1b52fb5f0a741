"""Facts and warnings on their way to a result."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Notes:
    """What one part of the harness adds to a result's `details` and `warnings`."""

    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __or__(self, other: Notes) -> Notes:
        warnings = list(dict.fromkeys(self.warnings + other.warnings))
        return Notes(self.details | other.details, warnings)
