"""Load a `tokenizers` tokenizer by its path or its hub name."""

import os
import shutil
from pathlib import Path

from tokenizers import Tokenizer

from harness.loading.data.tokenizer_versions import parse_tokenizer
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder, digest
from harness.storage.text import open_text
from harness.system.errors import InputError

_FILE = "tokenizer.json"


def load_tokenizer(name: str, key: str, context: IndexContext) -> Tokenizer:
    """Load the tokenizer that `read_tokenizer` finds."""
    try:
        return parse_tokenizer(read_tokenizer(name, key, context))
    except ValueError as error:
        raise InputError(f"{key}={name} is no {_FILE}: {error}") from None


def read_tokenizer(name: str, key: str, context: IndexContext) -> str:
    """Return the text of a tokenizer.json, given its path, its folder or its name on the hub.

    A download is cached, so that ranks need no network. `key` is the setting to name in errors.
    """

    def download(folder: Path) -> None:
        context.progress.update(f"Downloading the tokenizer {name}", 0, None)
        from huggingface_hub import hf_hub_download  # slow to import

        try:
            # The file is kept as it is, since each version of `tokenizers` saves it differently.
            file = hf_hub_download(name, _FILE)
        except Exception as error:  # the hub's client raises many kinds
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{key}={name} is no local file, and can't be downloaded ({cause}). "
                f"Check the name, or give a {_FILE}."
            ) from None
        shutil.copyfile(file, folder / _FILE)

    path = Path(name).expanduser()
    if not os.path.exists(path):
        if path.is_absolute() or name.endswith((".json", ".txt")):
            raise InputError(f"{key}: {path} does not exist. Give a file, or a hub name.")
        path = cached_folder(
            context.cache_dir / "tokenizers-v2" / digest(name), download, context.progress
        )
    with open_text(path / _FILE if path.is_dir() else path) as file:
        return file.read()
