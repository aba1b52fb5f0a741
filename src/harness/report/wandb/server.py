"""Finding out whether W&B can be used online. Its own login would contact it, or prompt."""

import configparser
import netrc
import os
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies


def base_url() -> str:
    """Return the address of the server that W&B's client would use."""
    settings = configparser.ConfigParser(interpolation=None)
    folder = Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb")).expanduser()
    with suppress(configparser.Error, UnicodeError):
        settings.read(folder / "settings")  # where `wandb login --host` keeps it
    saved = settings.get("default", "base_url", fallback="https://api.wandb.ai")
    return os.environ.get("WANDB_BASE_URL") or saved


def has_key() -> bool:
    """Say whether W&B's client would find credentials for that server."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    paths = [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]
    for path in paths:
        with suppress(OSError, ValueError, netrc.NetrcParseError):
            return urlsplit(base_url()).netloc in netrc.netrc(os.path.expanduser(path)).hosts
    return False


def why_offline() -> str | None:
    """Return what rules out going online, or None if nothing does.

    This takes seconds, where W&B's client would retry for minutes.
    """
    if not has_key():
        return "no key is configured (run `wandb login`, or set WANDB_API_KEY)"
    try:
        url = urlsplit(base_url())
        if url.scheme not in getproxies():  # behind a proxy, a direct connection proves nothing
            port = url.port or (80 if url.scheme == "http" else 443)
            socket.create_connection((url.hostname or "", port), timeout=3).close()
    except (OSError, ValueError) as error:
        return f"its server can't be reached ({error})"
    return None
