"""Match the placeholders in a conversation with its images, videos and audio."""

import base64
import binascii
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import unquote

from harness.loading.data.zoe_mix.records import RowError, as_text

MEDIA_KINDS = ("image", "video", "audio")
_PLACEHOLDER = re.compile(r"(<\|?(?:image|video|audio)\|?>)")
_URL = re.compile(r"(?i)(?!s3:|file:)[a-z][a-z0-9+.-]+://")


@dataclass
class Slot:
    """A place in a turn for an image, a video or a recording."""

    kind: str
    source: Any = None  # if a content part names one
    spelling: str = ""  # in the text; a content part has none

    def __str__(self) -> str:
        return self.spelling or f"<{self.kind}>"


Piece: TypeAlias = str | Slot


def split_placeholders(text: str, text_tags: Iterable[str] = ()) -> list[Piece]:
    """Split a text at its placeholders. Those spelt as one of `text_tags` are ordinary text."""
    pieces: list[Piece] = [""]
    for number, part in enumerate(_PLACEHOLDER.split(text)):
        if number % 2 and part not in text_tags:
            pieces += [Slot(part.strip("<|>"), spelling=part), ""]
        else:
            pieces[-1] = f"{pieces[-1]}{part}"
    return pieces


def is_url(path: str | None) -> bool:
    return bool(path and _URL.match(path))


def fill_slots(
    slots: list[Slot], listed: dict[str, list[Any]]
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return a row's media columns, and by kind the listed media that found no slot."""
    by_kind = {kind: [slot for slot in slots if slot.kind == kind] for kind in MEDIA_KINDS}
    if listed["video"] and not by_kind["video"] and not listed["image"]:  # as in LLaVA-Video
        by_kind["video"] = [slot for slot in by_kind["image"] if slot.source is None]
        by_kind["image"] = [slot for slot in by_kind["image"] if slot.source is not None]
        for slot in by_kind["video"]:
            slot.kind, slot.spelling = "video", ""

    columns: dict[str, Any] = {"text_tags": []}
    left_over = {}
    for kind, kind_slots in by_kind.items():
        media, tag = [_media(item, kind) for item in listed[kind]], f"<{kind}>"
        # HTML has <video> and <audio>. It has no <image>, so a lone one has lost its file.
        may_be_text = kind != "image" or any(slot.source is not None for slot in kind_slots)
        if not media and may_be_text and any(slot.spelling == tag for slot in kind_slots):
            columns["text_tags"].append(tag)
            kind_slots = [slot for slot in kind_slots if slot.spelling != tag]
            for slot in kind_slots:
                slot.spelling = f"<|{kind}|>"
        has_all = len(media) >= len(kind_slots)
        taking = [slot for slot in kind_slots if has_all or slot.source is None]
        if len(taking) > len(media):
            raise _too_few(kind, len(taking), len(media))
        unplaced = iter(media)
        columns[kind] = [
            next(unplaced) if has_all or slot.source is None else _media(slot.source, kind)
            for slot in kind_slots
        ]
        left_over[kind] = list(unplaced)
    return columns, left_over


def _too_few(kind: str, placeholders: int, listed: int) -> RowError:
    plural = "s" * (placeholders > 1)
    return RowError(
        f"has {placeholders} <{kind}> placeholder{plural}, but lists "
        + (f"only {listed} of the files" if listed else f"no {kind}"),
        f"List a file for each in `{kind}s`.",
    )


def _media(item: Any, kind: str) -> dict[str, Any]:
    """Return an item's `path`, or its `bytes` if it is embedded."""
    if isinstance(item, dict):  # as `datasets` and OpenAI give it
        if isinstance(item.get("data"), str):
            item = f"data:;base64,{item['data']}"
        else:
            embedded = item.get("bytes")
            item = embedded if isinstance(embedded, bytes) else item.get("path") or item.get("url")
    if isinstance(item, str) and item.startswith("data:") and ";base64," in item[:100]:
        try:
            item = base64.b64decode(item.partition(",")[2])
        except (binascii.Error, ValueError):
            raise RowError(f"embeds its {kind} in damaged base64") from None
    if isinstance(item, bytes):
        if kind == "video":
            raise RowError("embeds a video; videos must be files")
        return {"bytes": item}
    if not isinstance(item, str) or "\0" in item:
        raise RowError(f"has a {type(item).__name__} where the path of its {kind} should be")
    is_file_url = item.lower().startswith("file://")
    return {"path": as_text(unquote(item[len("file://") :]) if is_file_url else item)}
