"""What `data.target` names, once it has been called."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from harness.adapters.config import CustomConfig
from harness.system.errors import InputError
from harness.system.user_code import find, user_code


def target_maker(config: CustomConfig, rank: int, world_size: int) -> Callable[[], Any]:
    """Each call of it calls a callable target again."""
    with _one_process_group():
        found = find("data.target", str(config.target), afresh=True)
    holds_data = hasattr(found, "__iter__") or hasattr(found, "__getitem__")
    if not callable(found) or (holds_data and not inspect.isclass(found)):
        if config.args:
            raise InputError(f"data.args needs a callable, and {config.target} is none.")
        return lambda: found
    named = inspect.signature(found).parameters
    place = {"rank": rank, "world_size": world_size}
    arguments = {name: value for name, value in place.items() if name in named} | config.args
    try:
        inspect.signature(found, follow_wrapped=False).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"data.target={config.target} takes ({', '.join(named)}): {error}. "
            "Pass each argument as +data.args.NAME=VALUE."
        ) from None
    return partial(_call, found, arguments)


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    with _one_process_group(), user_code():
        return function(**arguments)


def _one_process_group() -> Any:
    """Code that starts the process group itself finds ours already there."""
    start = dist.init_process_group

    def start_once(*args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            start(*args, **kwargs)

    return patch.object(dist, "init_process_group", start_once)
