"""Chinese corpora in each format, and what a loader should make of them."""

import csv
import gzip
import io
import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as parquet
from pypinyin.constants import PINYIN_DICT

from harness import open_loader

_WORDS = "银行 行走 音乐 快乐 女儿 重慶 臺灣的長城 ， GPU 2024 😀 。 数据加载器很快 𠮷 兙 略"


def documents(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(_WORDS.split(), k=rng.randint(1, 30))) for _ in range(count)]


def write_corpus(path, texts, encoding="utf-8", newline="\n", field="content"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pa.table({field: texts}), path, row_group_size=70)
        return path
    if "json" in path.name.lower():
        texts = [json.dumps({field: text}, ensure_ascii=False) for text in texts]
    content = "".join(text + newline for text in texts)
    if {".csv", ".tsv"} & set(path.suffixes):
        table = io.StringIO()
        writer = csv.writer(table, delimiter="," if ".csv" in path.suffixes else "\t")
        writer.writerows([("title", field), *(("标题", text) for text in texts)])
        content = table.getvalue()
    data = content.encode(encoding)
    if path.suffix == ".zst":
        data = pa.compress(data, "zstd", asbytes=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def stream(path, *overrides, **ranks):
    defaults = "data=pinyin_stream", "backend.workers=0", "batch_size=64", "device=cpu"
    return open_loader(*defaults, f"data.path={path}", *overrides, **ranks)


def readable(texts):
    """Count the characters that pypinyin can read, each of which should be a target once."""
    return Counter(c for text in texts for c in text if ord(c) in PINYIN_DICT)


def characters(loader):
    """Return the readable character of each token id."""
    ids = loader.workload._vocabulary.ids
    return {int(ids[code]): chr(code) for code in PINYIN_DICT}


def targets(loader):
    """Count the characters that are labels in one epoch."""
    labels = Counter(label for batch in loader for label in batch["labels"].tolist() if label > 0)
    by_id = characters(loader)
    return Counter({by_id[label]: count for label, count in labels.items()})
