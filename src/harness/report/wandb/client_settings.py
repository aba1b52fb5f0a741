"""The script that asks W&B's client how the user has set it up, in a child process.

It contacts no server. That takes private parts of the client, since the public `wandb.setup`
starts its service and `wandb.login` checks the key with the server.
"""

import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wandb.sdk import wandb_setup


def client_settings() -> dict[str, Any]:
    """Return the fields of a `ClientSettings`, from W&B's variables, settings files and netrc."""
    settings = wandb_setup._setup(start_service=False).settings
    return {"mode": settings.mode, "base_url": settings.base_url, "has_key": _has_key(settings)}


def _has_key(settings: Any) -> bool:
    if settings.api_key or settings.identity_token_file:
        return True
    for name in ("wandb.sdk.lib.wbauth", "wandb.sdk.lib.auth"):  # since 0.24, and in 0.23
        if find_spec(name) and hasattr(module := import_module(name), "read_netrc_auth"):
            return bool(module.read_netrc_auth(host=settings.base_url))
    return bool(import_module("wandb.sdk.lib.apikey").api_key(settings))


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(client_settings()))
