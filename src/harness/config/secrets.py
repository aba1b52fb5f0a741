"""Keeping secrets out of every file that is written.

Hydra saves the config as it was typed, so a secret may only come from the environment.
"""

import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

from harness.results.result import Result
from harness.system.errors import InputError
from harness.system.script import given_command, require_command

REDACTED = "<redacted>"

_SECRET_NAME = re.compile(
    r"(secrets?|token|passw(or)?d|passphrase|credentials?|authorization|(^|[._])auth"
    r"|(api|access|secret|private|wandb)[._-]?key(_?id)?)$",
    re.IGNORECASE,
)
# These end in "token", but are a tokenizer's settings.
_TOKENIZER_NAME = re.compile(r"(^|[._])(pad|eos|bos|unk|sep|cls|mask|image|shift)_token$")
_ASSIGNMENT = re.compile(r"""([\w.-]+)\s*[=:]\s*(?=['"]?([^\s'"]*))""")
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# What only points to a secret: a variable with no default, another key, or a shell command.
_REFERENCE = re.compile(r"\$\{oc\.env:\w+(,\s*null)?\}|\$\{[\w.]+\}|^\$([A-Z_]+$|\()")


def _is_secret_name(key: str) -> bool:
    return bool(_SECRET_NAME.search(key)) and not _TOKENIZER_NAME.search(key)


def _leaves(node: Any, key: str = "", secret: bool = False) -> Iterator[tuple[str, str, bool]]:
    """Yield the key and text of each value, and whether it stands under a secret's name."""
    if isinstance(node, dict):
        for name, value in node.items():
            inner = f"{key}.{name}" if key else str(name)
            yield from _leaves(value, inner, secret or _is_secret_name(inner))
    elif isinstance(node, list):
        for value in node:
            yield from _leaves(value, key, secret)
    elif node is not None and not isinstance(node, bool):
        yield key, str(node), secret


def refuse_literal_secrets(unresolved: Any) -> None:
    """Raise an InputError if a config or a list of overrides spells out a secret.

    The message never repeats the value.
    """
    for key, text, secret in _leaves(unresolved):
        text = text.replace("\\", "")  # Hydra escapes the overrides of a sweep's jobs
        suspects = [(key, text)] if secret else []
        suspects += [pair for pair in _ASSIGNMENT.findall(text) if _is_secret_name(pair[0])]
        where = key or text.partition("=")[0]
        suspects += [(where, password) for password in _URL_PASSWORD.findall(text)]
        for name, value in suspects:
            if value.lower() not in ("", "null", "true", "false") and not _REFERENCE.search(value):
                raise InputError(
                    f"{name} holds a secret in plain text, which Hydra would save to disk. Put the "
                    "secret in an environment variable, and write ${oc.env:NAME} in its place, in "
                    "single quotes on a command line."
                )


def secret_values(resolved: Any) -> list[str]:
    """Return the values under secret names in this config or the environment, longest first."""
    values = {text for _, text, secret in _leaves(resolved) if secret and len(text) >= 6}
    # In the environment, a short one is likely a stand-in such as "testing", which paths may hold.
    values |= {text for _, text, secret in _leaves(dict(os.environ)) if secret and len(text) >= 12}
    if command := given_command():
        values |= {secret for secret in _secrets_in(command.words) if len(secret) >= 6}
    return sorted(values, key=len, reverse=True)


def _secrets_in(words: list[str]) -> Iterator[str]:
    """Yield the secrets in a command, as in `--token X`, `--api-key=X` or a URL's password."""
    # A word may itself be a command, as after `bash -c`.
    parts = [part.strip("'\"") for word in words for part in word.split()]
    for part, following in zip(parts, [*parts[1:], ""], strict=True):
        name, equals, value = part.partition("=")
        if _is_secret_name(name.replace("-", "_")) and (equals or name.startswith("-")):
            secret = value.strip("'\"") if equals else following
            if secret and not secret.startswith("-") and secret.lower() not in ("true", "false"):
                yield secret
        yield from _URL_PASSWORD.findall(part)


def command_to_show() -> str:
    """Return the user's training command as one line of shell, without its secrets."""
    words = require_command().words
    for secret in {*_secrets_in(words)}:  # a short one is replaced only where it stands whole
        whole = re.compile(rf"(?<![^\s=:'\"]){re.escape(secret)}(?![^\s@'\"])")
        words = [whole.sub(REDACTED, word) for word in words]
    return shlex.join(redact(words, secret_values({})))


def typed_command(result: Result) -> str | None:
    """Return a result's training command with its secrets, if this process was given it."""
    command, data = given_command(), result.config.get("data")
    has_command = isinstance(data, dict) and data.get("command")
    return shlex.join(command.words) if command and has_command else None


def redact(node: Any, secrets: list[str], key: str = "") -> Any:
    """Return a copy without the values under a secret's name, or these secrets anywhere else."""
    if _is_secret_name(key) and node is not None and not isinstance(node, bool):
        return REDACTED
    if isinstance(node, dict):
        return {redact(k, secrets): redact(v, secrets, f"{key}.{k}") for k, v in node.items()}
    if isinstance(node, list):
        return [redact(value, secrets) for value in node]
    if isinstance(node, str):
        for secret in secrets:
            node = node.replace(secret, REDACTED)
    return node


def without_secrets(result: Result) -> Result:
    """Return a copy of the result that is safe to write and to show."""
    return Result.model_validate(redact(result.model_dump(), secret_values(result.config)))
