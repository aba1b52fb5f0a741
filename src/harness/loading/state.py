"""A loader's checkpoint: plain data, and the same on every rank where a plan lists the samples."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from harness.system.errors import InputError

VERSION = 1


class Position(NamedTuple):
    """Where a loader stands."""

    epoch: int = 0
    step: int = 0  # batches that the caller has taken
    bookmark: Any = None  # a native reader's own checkpoint, or the place in a stream


def to_state(fingerprint: dict[str, Any], position: Position) -> dict[str, Any]:
    return {
        "version": VERSION,
        "fingerprint": dict(fingerprint),
        "epoch": position.epoch,
        "position": position.step,
        "bookmark": position.bookmark,
    }


def from_state(
    state: Mapping[str, Any], fingerprint: dict[str, Any], steps: int | None
) -> Position:
    """Return the position in a state, or refuse one that would mean other samples here."""
    try:
        if state["version"] != VERSION:
            raise InputError(
                f"This loader state has version {state['version']}, and this release reads "
                f"version {VERSION}. Upgrade the harness."
            )
        saved = dict(state["fingerprint"])
        position = Position(int(state["epoch"]), int(state["position"]), state["bookmark"])
    except (KeyError, TypeError, ValueError):
        raise InputError("This is not a loader state. Pass what state_dict() returned.") from None
    differences = [
        "data (other files, or other samples cut from them)"
        if key == "data"
        else f"{key} ({saved.get(key)} then, {value} now)"
        for key, value in fingerprint.items()
        if saved.get(key) != value
    ]
    if differences:
        raise InputError(
            f"Can't resume exactly: the state was saved with another {', '.join(differences)}. "
            "Restore those settings, or start a new epoch with set_epoch()."
        )
    if position.epoch < 0 or not 0 <= position.step <= (steps or position.step):
        raise InputError(
            f"This loader state is damaged: it stands at step {position.step} in epoch "
            f"{position.epoch}. Pass what state_dict() returned."
        )
    return position
