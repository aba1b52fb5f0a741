"""Settings that name the code they configure, so heavy libraries load only when used."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass
class ComponentConfig:
    """One choice of a config group. Its default values stand in its YAML file."""

    _target_: str
    name: str

    def build(self, *args: Any) -> Any:
        """Import the target and call it with these settings and `args`."""
        return resolve_name(self._target_)(self, *args)
