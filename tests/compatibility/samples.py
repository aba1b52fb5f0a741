"""The stored samples in tests/formats/, and the data that they were made on."""

import json
import shutil
from pathlib import Path

import numpy as np

FORMATS = Path(__file__).parents[1] / "formats"
# `data=custom` offered these only to refuse them.
WITHDRAWN = {"path", "exclude", "concurrency", "anonymous"}


def read_sample(name):
    return json.loads((FORMATS / name).read_text("utf-8"))


def write_data(folder):
    """Fill a folder with the data that the samples name by relative paths, and return it."""
    shutil.copytree(FORMATS / "data", folder, dirs_exist_ok=True)
    shutil.copytree(FORMATS / "videos", folder / "videos")
    # These files are too big to commit. The stored states depend on them, so never change them.
    for frames in range(40, 52):
        np.save(folder / f"motions/{frames}.npy", np.zeros((frames, 276), np.float32))
    np.save(folder / "motions/prompt.npy", np.zeros((1, 4096), np.float32))
    words = ["银行", "音乐", "数据", "长城", "女儿"]
    lines = (f"{words[number % 5]} {'x' * (4000 + number)}\n" for number in range(30))
    (folder / "corpus/long.txt").write_bytes("".join(lines).encode())
    return folder


def ids_of(batches):
    return [batch["sample_id"].tolist() for batch in batches]


def describe(loader, sample_id, folder):
    """Return `loader.describe(sample_id)` as JSON values, with paths relative to the folder."""
    text = json.dumps(loader.describe(sample_id), default=str, ensure_ascii=False)
    return json.loads(text.replace(f"{folder}/", ""))


def layout_of(batch):
    """Return the type and shape of each tensor in a batch."""
    return {key: f"{value.dtype} {list(value.shape)}" for key, value in batch.items()}


def changed_values(stored, today, where=""):
    """List the stored values that are missing or different today. New keys are allowed."""
    if isinstance(stored, dict) and isinstance(today, dict):
        changes = [f"{where}{key} is missing" for key in stored if key not in today]
        for key in stored.keys() & today.keys():
            changes += changed_values(stored[key], today[key], f"{where}{key}.")
        return changes
    same = stored == today and isinstance(stored, bool) == isinstance(today, bool)
    return [] if same else [f"{where[:-1]} was {stored!r}, and is now {today!r}"]


def changed_types(stored, today, where=""):
    """List the keys of a stored result that are missing today, or hold another JSON type.

    Null matches any type, because a figure that the system can't give is null. The length of a
    list may differ from run to run, so only first items are compared.
    """
    if stored is None or today is None:
        return []
    if _json_type(stored) is not _json_type(today):
        return [f"{where[:-1]} was {stored!r}, and is now {today!r}"]
    if isinstance(stored, list) and stored and today:
        return changed_types(stored[0], today[0], f"{where}0.")
    changes = []
    if isinstance(stored, dict) and not where.endswith("stage_ms."):  # only stages that took time
        for key in stored.keys() - {"_target_"}:
            if key in today:
                changes += changed_types(stored[key], today[key], f"{where}{key}.")
            elif not (stored.get("name") == "custom" and key in WITHDRAWN):
                changes.append(f"{where}{key} is missing")
    return changes


def _json_type(value):
    return float if type(value) is int else type(value)


def read_with_paths_in(folder, name):
    """Return a sample's text, with its absolute paths pointing into this folder."""
    return (FORMATS / name).read_text("utf-8").replace("/data/", f"{folder}/")


def make_older(result_file):
    """Rewrite a copied result as if from a release with fewer keys and other module names."""
    result = json.loads(result_file.read_text("utf-8"))
    config = result["config"]
    del config["drop_last"], config["measure"]["cache"], config["backend"]["start_method"]
    del config["data"]["decode"], config["data"]["limit"]
    for group in ("task", "data", "sampler", "backend"):
        config[group]["_target_"] = "harness.a_module_that_has_moved.Name"
    result_file.write_text(json.dumps(result))
