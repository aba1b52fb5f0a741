"""A loader's checkpoint: plain data, and the same on every rank where a plan lists the samples."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from harness.system.errors import InputError

VERSION = 2  # the data's fingerprint is of its content; in version 1, often only of its sizes
RESIZED = "resized"  # the key in a bookmark under which resizing.py keeps its entries
DAMAGED = "This loader state is damaged. Pass what state_dict() returned."

_SHAPE = ("world_size", "batch_size", "rank")  # of the job, which resizing may change
_ARGUMENTS = "data.args"  # they may only have moved the data. Optional in a state


class Position(NamedTuple):
    """Where a loader stands."""

    epoch: int = 0
    step: int = 0  # batches that the caller has taken
    bookmark: Any = None  # a native reader's checkpoint, the place in a stream, or resizings


class SavedState(NamedTuple):
    settings: dict[str, Any]  # those that decide the order
    position: Position
    follows_last_batch: bool = False  # it was saved inside the loop of the epoch before


def to_state(saved: SavedState) -> dict[str, Any]:
    state = {
        "version": VERSION,
        "fingerprint": dict(saved.settings),
        "epoch": saved.position.epoch,
        "position": saved.position.step,
        "bookmark": saved.position.bookmark,
    }
    return state | {"follows_last_batch": True} if saved.follows_last_batch else state


def from_state(
    state: Mapping[str, Any], fingerprint: str, v1_fingerprints: Callable[[], Collection[str]]
) -> SavedState:
    """Check a stored state, and migrate it to today's version.

    `fingerprint` is the data's. A state of version 1 gets it in place of any of `v1_fingerprints`.
    """
    try:
        if state["version"] not in (1, VERSION):
            raise InputError(
                f"This loader state has version {state['version']}, and this release reads "
                f"versions up to {VERSION}. Upgrade the harness."
            )
        position = Position(int(state["epoch"]), int(state["position"]), state["bookmark"])
        saved = SavedState(dict(state["fingerprint"]), position, "follows_last_batch" in state)
    except (KeyError, TypeError, ValueError):
        raise InputError("This is not a loader state. Pass what state_dict() returned.") from None
    if position.epoch < 0 or position.step < 0:
        raise damaged_position(position)
    if state["version"] == 1 and saved.settings.get("data") in v1_fingerprints():
        saved.settings["data"] = fingerprint
    return saved


def damaged_position(position: Position) -> InputError:
    return InputError(
        f"This loader state is damaged: it stands at step {position.step} in epoch "
        f"{position.epoch}. Pass what state_dict() returned."
    )


def must_resize(saved: Mapping[str, Any], settings: Mapping[str, Any], strict: bool) -> bool:
    """Say whether a state is from a job of another shape. Refuse one that can't be used here."""
    changed = [
        key
        for key, value in settings.items()
        if saved.get(key, value if key == _ARGUMENTS else None) != value
    ]
    refused = [key for key in changed if strict or key not in (*_SHAPE, _ARGUMENTS)]
    if not refused:
        return any(key in _SHAPE for key in changed)
    wordings = {
        "data": "data (other files, or other samples cut from them)",
        _ARGUMENTS: _ARGUMENTS,
    }
    differences = [
        wordings.get(key, f"{key} ({saved.get(key)} then, {settings[key]} now)") for key in refused
    ]
    remedy = "Restore those settings, or start a new epoch with set_epoch()."
    if set(refused) <= {*_SHAPE, _ARGUMENTS}:
        remedy = "To go on with the samples that the epoch still owes, pass strict=False."
    if _ARGUMENTS in refused and "data" not in refused:
        remedy += " Do that only if the dataset still holds the same samples."
    raise InputError(
        f"Can't resume exactly: the state was saved with another {', '.join(differences)}. {remedy}"
    )
