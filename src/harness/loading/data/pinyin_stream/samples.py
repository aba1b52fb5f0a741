"""Generate a sample corpus of random sentences, with polyphones, digits and English."""

import json
import random
from pathlib import Path

from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder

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
