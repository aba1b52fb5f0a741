"""How every job ends: its result is written, shown, and only then sent to W&B."""

from dataclasses import fields
from pathlib import Path

from harness.config.secrets import redact, secret_values, without_secrets
from harness.contracts.errors import InputError
from harness.report.config import WandbConfig
from harness.report.summary import print_summary, print_wandb, print_warnings
from harness.report.wandb.publish import publish
from harness.results.record import Result


def sweep_details(folder: Path, label: str) -> dict[str, str]:
    """The sweep that a job belongs to, and the overrides that set it apart there."""
    return {"name": f"{folder.parent.name}/{folder.name}", "label": label}


def record(result: Result, folder: Path) -> Result:
    """Write and show the result without its secrets, and return it so."""
    result = without_secrets(result)
    result.write(folder)
    print_summary(result, folder)
    return result


def send_to_wandb(result: Result, folder: Path) -> None:
    try:
        config = WandbConfig(*(result.config["wandb"][key.name] for key in fields(WandbConfig)))
        notes = publish(config, folder)
    except (KeyError, InputError, KeyboardInterrupt):
        return  # its own settings are what the job failed on, or the user won't wait
    notes.warnings = redact(notes.warnings, secret_values({}))
    result.add(notes)
    result.write(folder)
    print_warnings(notes.warnings)
    print_wandb(result)
