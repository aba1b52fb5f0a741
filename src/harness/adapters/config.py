"""The settings of `data=custom`."""

import re
from dataclasses import dataclass
from typing import Any

from harness.loading.data.config import DataConfig
from harness.system.errors import InputError, UnsupportedError
from harness.system.user_code import check_reference


@dataclass
class CustomConfig(DataConfig):
    target: str | None
    args: dict[str, Any]
    collate: str | None
    id_key: str | None
    set_epoch: bool
    rebuild: bool
    pick: str | None = None
    per_batch: bool | None = None
    command: str | None = None  # without its secrets; system/script.py has the one to run

    def check(self, sampler: str, bucketed: bool) -> None:
        if self.command is not None:
            parse_pick(self.pick)
            if self.target or self.args or self.collate:
                raise InputError(
                    "A script builds its own loader. Leave out data.target, data.args and "
                    "data.collate, or else the command after `--`."
                )
        elif self.target is None:
            raise InputError(
                "data=custom needs data.target=pkg.module:name or file.py:name, or a script, as "
                "in: -- python train.py"
            )
        else:
            check_reference("data.target", self.target)
        if self.collate is not None:
            check_reference("data.collate", self.collate)
        if bucketed:
            raise UnsupportedError("sampler.buckets can't resize your samples. Leave it out.")


def parse_pick(pick: str | None) -> int | str | None:
    """Return a loader's number, or its place in the script, which holds on every rank."""
    if pick is None or re.fullmatch(r"[^/]+:\d+", pick):
        return pick
    if not pick.isdecimal():
        raise InputError(
            f"data.pick={pick} is no number, and no place such as train.py:42. A script's loaders "
            "are numbered from 0 in the order that it first iterates them, and task=watch lists "
            "them."
        )
    return int(pick)
