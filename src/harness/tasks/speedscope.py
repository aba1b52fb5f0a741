"""Saves a loader's sampled stacks as a file that speedscope shows as a flame graph."""

import json
from pathlib import Path

from harness.evidence.profile import Frame, Profile
from harness.storage.atomic import replacing
from harness.storage.outputs import SOFTWARE, free_path

SPEEDSCOPE_FILE = "profile.speedscope.json"
_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def write_speedscope(profiles: dict[str, Profile], folder: Path) -> str | None:
    """Write the profiles under their names, and return the path. Without stacks, write nothing."""
    numbers: dict[Frame, int] = {}
    listed = []
    for name, profile in profiles.items():
        if stacks := [stack for stack in profile.stacks if stack.frames]:
            samples = [[numbers.setdefault(f, len(numbers)) for f in s.frames] for s in stacks]
            weights = [stack.ns / 1e6 for stack in stacks]
            span = {"unit": "milliseconds", "startValue": 0, "endValue": sum(weights)}
            listed.append(
                {"type": "sampled", "name": name, **span, "samples": samples, "weights": weights}
            )
    if not listed:
        return None
    frames = [
        {"name": f"{f.function} ({f.place})", "file": f.file, "line": f.line} for f in numbers
    ]
    content = {"exporter": SOFTWARE, "$schema": _SCHEMA, "shared": {"frames": frames}}
    path = free_path(folder / SPEEDSCOPE_FILE)
    with replacing(path) as draft:
        draft.write_text(json.dumps(content | {"profiles": listed}))
    return str(path)
