"""Tell the files of a corpus from the notes, code and metadata that lie in the same folder.

A file that looks like data is never passed over: it is read, or it is reported as a bad file.
"""

import codecs
import csv
import io
import mimetypes
import re
import zlib
from pathlib import PurePosixPath

from harness.loading.data.pinyin_stream.config import EXTENSIONS, UNPACKED_EXTENSIONS, PinyinConfig
from harness.loading.data.pinyin_stream.lines import NoFieldError, choose_field
from harness.loading.data.pinyin_stream.unpacking import decompressed, is_table, table_header
from harness.storage.listing import Listing
from harness.storage.location import Location
from harness.storage.text import detect_encoding

HEAD_BYTES = 1 << 16
# Archives and tables that may hold a corpus, but that we can't read.
UNREADABLE_EXTENSIONS = (
    *(".zip", ".7z", ".rar", ".tar", ".tgz", ".tar.gz", ".tar.zst"),
    *(".xz", ".lzma", ".bz2", ".lz4", ".br"),
    *(".arrow", ".feather", ".avro", ".orc", ".xlsx", ".xls", ".ods", ".sqlite"),
)
_KNOWN_EXTENSIONS = EXTENSIONS + UNPACKED_EXTENSIONS + UNREADABLE_EXTENSIONS
_NOTE = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.(txt|text|json)")
# These are notes only if their extension is not one of a corpus file.
_NOTE_START = re.compile(r"readme|licen[cs]e|copying|notice|change(s|log)|citation|authors|说明")
_MARKUP = (".md", ".markdown", ".rst")
_MAX_MARKUP_BYTES = 1 << 16  # of all such files together; more than this is no documentation
_CODE = (".py", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".out", ".err")
_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True]  # Python's own, the same on each machine
_METADATA_TABLE = re.compile(r"(meta|metadata|manifest|index|labels?|stats|dataset_infos?)\..*")
_CHINESE = re.compile(r"[\u4e00-\u9fff]|\\u[4-9][0-9a-fA-F]{3}")  # also as JSON escapes it
_MIN_CHINESE_SHARE = 0.1
_READ_ERRORS = (OSError, EOFError, zlib.error)


def candidate_names(listing: Listing) -> list[str]:
    """Return the files of a folder, without those whose names show that they are no data."""
    names = [name for name in listing.names if not _is_unrelated(PurePosixPath(name).name.lower())]
    markup = {name for name in names if name.lower().endswith(_MARKUP)}
    is_documentation = sum(listing.version(name)[0] for name in markup) <= _MAX_MARKUP_BYTES
    return [name for name in names if not (is_documentation and name in markup)]


def _is_unrelated(name: str) -> bool:
    if name.endswith(_KNOWN_EXTENSIONS):
        return bool(_NOTE.fullmatch(name))
    media_type = _MEDIA_TYPES.get(PurePosixPath(name).suffix, "")
    is_media = media_type.startswith(("image/", "audio/", "video/"))
    return is_media or name.endswith(_CODE) or bool(_NOTE_START.match(name))


def looks_like_data(path: Location, config: PinyinConfig) -> bool:
    """Say whether one of the `candidate_names` belongs to the corpus.

    A CSV file may be metadata, and a file of an unknown kind may be anything, so the first bytes
    of those decide.
    """
    name = path.name.lower()
    if name.endswith(_KNOWN_EXTENSIONS) and not is_table(name):
        return True
    try:
        head = _head(path)
    except _READ_ERRORS:
        return True  # indexing will report it
    if is_table(name):
        encoding = detect_encoding(head, config.encoding)
        return encoding is None or _is_text_table(head.decode(encoding, "ignore"), name, config)
    if head.startswith(b"PAR1"):
        return True
    if b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False  # binary, and a third of all byte pairs are Chinese in UTF-16
    # In an unknown Chinese encoding, such as Big5, the characters are wrong but still Chinese.
    text = head.decode(detect_encoding(head, config.encoding) or "gb18030", "ignore")
    return sum(map(len, _CHINESE.findall(text))) > _MIN_CHINESE_SHARE * len(text)


def _is_text_table(text: str, name: str, config: PinyinConfig) -> bool:
    """Say whether a table that starts with this text has the text's column, or Chinese anywhere."""
    try:
        header, _ = table_header(io.StringIO(text, newline=""), name, config.text_field)
        choose_field(header, config.text_field)
    except (NoFieldError, csv.Error):
        return bool(_CHINESE.search(text)) and not _METADATA_TABLE.fullmatch(name)
    return True


def is_packed_copy(packed: Location, plain: Location) -> bool:
    """Say whether a compressed file starts with the same text as a plain one."""
    try:
        return _head(packed) == _head(plain)
    except _READ_ERRORS:
        return False


def _head(path: Location) -> bytes:
    with path.open("rb") as file:
        return bytes(decompressed(file, path.name).read(HEAD_BYTES))
