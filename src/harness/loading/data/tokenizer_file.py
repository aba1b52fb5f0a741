"""Load a `tokenizers` tokenizer by its path or its hub name."""

import os
from pathlib import Path

from tokenizers import Tokenizer

from harness.loading.data.tokenizer_versions import DOWNLOADS, parse_tokenizer
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder, digest
from harness.storage.text import open_text
from harness.system.errors import InputError

_FILE = "tokenizer.json"


def load_tokenizer(name: str, key: str, context: IndexContext) -> Tokenizer:
    """Load a tokenizer.json, a folder that holds one, or a tokenizer on the hub.

    A download is cached, so that ranks need no network. `key` is the setting to name in errors.
    """

    def download(folder: Path) -> None:
        context.progress.update(f"Downloading the tokenizer {name}", 0, None)
        try:
            text = Tokenizer.from_pretrained(name).to_str()
        except Exception as error:  # the hub's client raises many kinds
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{key}={name} is no local file, and can't be downloaded ({cause}). "
                f"Check the name, or give a {_FILE}."
            ) from None
        (folder / _FILE).write_text(text, "utf-8")

    path = Path(name).expanduser()
    if not os.path.exists(path):
        if path.is_absolute() or name.endswith((".json", ".txt")):
            raise InputError(f"{key}: {path} does not exist. Give a file, or a hub name.")
        path = cached_folder(
            context.cache_dir / DOWNLOADS / digest(name), download, context.progress
        )
    with open_text(path / _FILE if path.is_dir() else path) as file:
        try:
            return parse_tokenizer(file.read())
        except ValueError as error:
            raise InputError(f"{key}={name} is no {_FILE}: {error}") from None
