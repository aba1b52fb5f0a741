"""The base of all settings that name the code that they configure."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass
class ComponentConfig:
    """The settings of one choice in a config group, such as `sampler=chunked`.

    Default values are in the choice's YAML file under conf/. The code is named by a string, so
    that its heavy libraries are imported only when it is used.
    """

    _target_: str  # the dotted path of a class or function
    name: str

    def build(self, *args: Any) -> Any:
        """Import the target and call it with these settings and `args`."""
        return resolve_name(self._target_)(self, *args)
