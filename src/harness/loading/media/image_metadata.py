"""Removing an image's metadata, which Pillow may refuse although the pixels are sound."""

_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP14 stays, since it names the colour space
_JPEG_SCAN = 0xDA


def without_metadata(data: bytes) -> bytes:
    """Return a PNG or JPEG file with only what its pixels need. Any other is returned as it is."""
    if data.startswith(_PNG):
        parts, at = [_PNG], len(_PNG)
        while at < len(data):
            end = at + 12 + int.from_bytes(data[at : at + 4], "big")
            kind = data[at + 4 : at + 8]
            if kind[:1].isupper() or kind == b"tRNS":  # a capital marks an essential chunk
                parts.append(data[at:end])
            at = end
        return b"".join(parts)
    if data.startswith(b"\xff\xd8"):
        parts, at = [data[:2]], 2
        while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != _JPEG_SCAN:
            end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
            if data[at + 1] not in _JPEG_METADATA:
                parts.append(data[at:end])
            at = end
        return b"".join([*parts, data[at:]])
    return data
