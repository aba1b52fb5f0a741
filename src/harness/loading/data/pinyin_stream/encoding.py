"""Telling a file's encoding from its first bytes."""

import codecs

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    "\ufeff".encode("gb18030"): "gb18030",
}
_MOSTLY = 0.9


def tell_encoding(head: bytes, configured: str | None) -> str | None:
    """None where it can't be told. Most bytes decode as GB18030, so the text must look right."""
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if marked or configured:
        return marked or configured
    if b"\0" not in head:
        foreign = [c for c in _decode(head, "utf-8") if not c.isascii()]
        if foreign.count("\ufffd") <= (1 - _MOSTLY) * len(foreign):
            return "utf-8"
    candidates = ("utf-16-le", "utf-16-be") if b"\0" in head else ("gb18030",)
    return next((name for name in candidates if _is_plausible(_decode(head, name))), None)


def _decode(head: bytes, encoding: str) -> str:
    return codecs.getincrementaldecoder(encoding)("replace").decode(head)


def _is_plausible(text: str) -> bool:
    foreign = [c for c in text[:4096] if not c.isascii()]
    return "\0" not in text and sum(map(_is_common, foreign)) >= _MOSTLY * len(foreign)


def _is_common(character: str) -> bool:
    """In the first level of GB 2312 or of Big5, or a mark of punctuation, or an emoji."""
    simplified, traditional = (character.encode(name, "ignore") for name in ("gb2312", "big5"))
    return (
        b"\xa1" <= simplified < b"\xa4"
        or b"\xb0" <= simplified < b"\xd8"
        or b"\xa4" <= traditional < b"\xc6"
        or "\U0001f300" <= character <= "\U0001faff"
    )
