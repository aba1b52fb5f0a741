"""Running under `wandb agent`, which starts the command once for each point of a W&B sweep."""

import os
import re

# Through these, the agent tells W&B's client which run to log, and with which parameters.
AGENT_VARIABLES = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")
# Hydra's other flags that take a value have a hyphen in their names, which no key has.
_PARAMETER = re.compile(r"--(?!(?:cfg|package|info)=)(\+*[\w./@]+)=(.*)", re.DOTALL)


def agent_variables() -> dict[str, str]:
    """Return the variables that name the agent's run, or none if no agent started this process."""
    if not os.environ.get("WANDB_SWEEP_ID"):
        return {}
    return {name: os.environ[name] for name in AGENT_VARIABLES if name in os.environ}


def with_agent_overrides(arguments: list[str]) -> list[str]:
    """Turn an agent's `--key=value` arguments into overrides. Without an agent, change nothing."""
    return list(map(_as_override, arguments)) if agent_variables() else arguments


def _as_override(argument: str) -> str:
    match = _PARAMETER.fullmatch(argument)
    if not match:
        return argument
    key, value = match.groups()
    return f"{key}={'null' if value == 'None' else value}"  # the agent writes null as Python does
