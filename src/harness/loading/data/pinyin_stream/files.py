"""Choose a corpus's files, unpack those that can't be streamed, and generate a sample corpus.

Notes, code and metadata may lie in the same folder as the data. A file that looks like data is
never passed over: it is read, or it is reported as a bad file.

zstd and CSV files are unpacked into plain text files in the cache. Neither can be read in pieces
where it lies. A CSV record may span lines, and pyarrow does not tell which text a given part of a
zstd file inflates to.
"""

import codecs
import csv
import gzip
import io
import json
import mimetypes
import random
import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TextIO

import pyarrow as pa

from harness.loading.data.pinyin_stream.config import EXTENSIONS, UNPACKED_EXTENSIONS, PinyinConfig
from harness.loading.data.pinyin_stream.lines import (
    GZIP_MAGIC,
    MAX_LINE_BYTES,
    DamageError,
    NoFieldError,
    choose_field,
    require_encoding,
)
from harness.loading.workload import IndexContext
from harness.storage.atomic import creating, naming_full_disk
from harness.storage.cache import cached_folder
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


def looks_like_data(path: Location, config: PinyinConfig) -> bool | None:
    """Say whether one of the `candidate_names` belongs to the corpus, or None if it is unreadable.

    A CSV file may be metadata, and a file of an unknown kind may be anything, so the first bytes
    of those decide.
    """
    name = path.name.lower()
    if name.endswith(_KNOWN_EXTENSIONS) and not is_table(name):
        return True
    try:
        head = _head(path)
    except _READ_ERRORS:
        return None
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


_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_DELIMITERS = {"csv": ",", "tsv": "\t"}
_HEAD_BYTES = 1 << 16


def needs_unpacking(head: bytes, name: str) -> bool:
    return _is_zstd(head, name) or is_table(name)


def is_table(name: str) -> bool:
    return _delimiter(name) is not None


def unpacked_name(name: str) -> str:
    """Return a file name that tells the format of this file's unpacked copy."""
    return f"{name}.jsonl" if is_table(name) else name.lower().removesuffix(".zst")


def decompressed(file: BinaryIO, name: str) -> Any:
    """Return a stream of what a zstd or gzip file holds, or any other file itself, at its start."""
    file.seek(0)
    head = file.read(len(_ZSTD_MAGIC))
    file.seek(0)
    if _is_zstd(head, name):
        return pa.CompressedInputStream(file, "zstd")
    return gzip.GzipFile(fileobj=file) if head.startswith(GZIP_MAGIC) else file


def table_header(text: TextIO, name: str, field: str | None) -> tuple[list[str], str]:
    """Read a table's first line, and return its column names and its delimiter.

    Spreadsheets save a .csv file with other delimiters too, so the first that gives `field` wins.
    """
    line = text.readline().lstrip("\ufeff")
    usual = _delimiter(name) or ","
    headers = {each: next(csv.reader([line], delimiter=each)) for each in usual + ",;\t|"}
    for delimiter, header in headers.items():
        with suppress(NoFieldError):
            choose_field(header, field)
            return header, delimiter
    return headers[usual], usual


def unpack(file: BinaryIO, name: str, copy: Path, config: PinyinConfig) -> None:
    """Write the file's text to `copy`. A CSV file becomes JSON Lines in UTF-8."""
    stream = decompressed(file, name)
    with naming_full_disk(copy.parent):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with creating(copy) as draft, draft.open("wb") as output:
            try:
                if is_table(name):
                    _write_column(io.BufferedReader(stream, _HEAD_BYTES), name, output, config)
                else:
                    shutil.copyfileobj(stream, output, 1 << 22)
            except (csv.Error, EOFError, zlib.error) as error:
                raise DamageError(f"is damaged ({error})") from None


def _write_column(
    table: io.BufferedReader, name: str, output: BinaryIO, config: PinyinConfig
) -> None:
    """Write a line of JSON for each record of a CSV file, with only the text's column."""
    encoding = require_encoding(table.peek(_HEAD_BYTES), config.encoding)
    # A bad byte is passed on, so that only its record is bad.
    text = io.TextIOWrapper(table, encoding, "surrogateescape", newline="")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    header, delimiter = table_header(text, name, config.text_field)
    field = choose_field(header, config.text_field)
    column = header.index(field)
    output.write(b"\n")  # in place of the header, so that each record keeps its number
    records = csv.reader(text, delimiter=delimiter, strict=True)
    for number, record in enumerate(records, 2):
        if any(map(str.strip, record[len(header) :])):
            raise DamageError(
                f"has more cells in record {number} than in its header (put its text in quotes)"
            )
        # A record that is too short is written without the field, and reported when it is read.
        row = {field: record[column]} if column < len(record) else {}
        line = json.dumps(row, ensure_ascii=False) if record else ""
        output.write(f"{line}\n".encode(errors="surrogatepass"))


def _is_zstd(head: bytes, name: str) -> bool:
    return head.startswith(_ZSTD_MAGIC) or name.lower().endswith(".zst")


def _delimiter(name: str) -> str | None:
    """Return the delimiter of a CSV or TSV file of this name, and None for any other file."""
    stem, _, extension = name.lower().removesuffix(".zst").removesuffix(".gz").rpartition(".")
    return _DELIMITERS.get(extension) if stem else None


_PARTS = (
    "今天早上 去年秋天 每逢周末 下雨的时候 2024年3月 会议结束以后 不久以前 到了晚上",
    "银行的职员 音乐老师 两位旅客 我的邻居 这家公司 村里的长辈 一群学生 重庆来的朋友 女儿",
    "在河边 沿着长城 在图书馆里 通过GPU集群 在市场附近 从火车站出发 在绿色的山坡上 在办公室",
    "慢慢地行走 重新检查了数据 还了三本书 觉得非常快乐 调整了计划 种下几棵树 睡了一觉 讨论策略",
    "大家都很满意 结果出乎意料 这需要很长时间 问题终于解决了 效率提高了15% 天色已经暗了下来",
)
_FILES = 4
_DOCUMENTS = 600  # in each file


def sample_corpus(context: IndexContext) -> Path:
    """Return the generated corpus's folder, writing it into the cache on first use."""

    def fill(folder: Path) -> None:
        for number in range(_FILES):
            (folder / f"part-{number}.jsonl").write_text(json_lines(_DOCUMENTS, number), "utf-8")

    return cached_folder(context.cache_dir / "pinyin_stream" / "samples-v1", fill, context.progress)


def json_lines(documents: int, seed: int) -> str:
    """Return this many generated documents, as the text of a JSON Lines file."""
    rng = random.Random(seed)
    parts = [part.split() for part in _PARTS]

    def sentence() -> str:
        return "{}，{}{}{}，{}。".format(*map(rng.choice, parts))

    texts = ("".join(sentence() for _ in range(rng.randint(1, 14))) for _ in range(documents))
    return "".join(json.dumps({"content": text}, ensure_ascii=False) + "\n" for text in texts)
