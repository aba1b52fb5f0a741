"""The text of --help.

Hydra's own takes seconds, because it copies its whole store for every group that it lists.
"""

import re
import textwrap
from collections.abc import Sequence

from omegaconf import OmegaConf

from harness.config.compose import compose_node, resolved
from harness.config.secrets import redact, secret_values
from harness.system.shipped import shipped_folder

_TEMPLATE = """\
The commonest commands:

  harness task=watch -- python train.py               How long does my job wait for data?
  harness task=tune -- python train.py                Which loader settings end the wait?
  harness task=audit ranks=2 -- python train.py       Does every sample arrive exactly once?
  harness data.path=/videos                           How fast is the built-in loader, and why?
  harness --multirun data.path=/videos data.layout=source,h264     Which of these is faster?

The harness says how fast a data loader is, whether it delivers the right samples, why it is slow,
and what to change. To measure a loader that you can import, pass data=custom data.target=a.py:fn.
The manual is in the project's docs folder.

Choose with group=option:

{groups}

Change any of these with key=value, as in backend.workers=4:

{settings}
Hydra's own flags: --hydra-help"""


def help_text(overrides: Sequence[str]) -> str:
    """Return the help, with the values that the settings have under these overrides."""
    return _TEMPLATE.format(groups=_list_groups(), settings=_list_settings(overrides))


def _list_groups() -> str:
    folders = {path.name: path for path in shipped_folder("conf").iterdir() if path.is_dir()}
    folders["launcher"] = shipped_folder("launchers")
    return "\n".join(
        f"  {group}: {', '.join(sorted(option.stem for option in folder.glob('*.yaml')))}"
        for group, folder in sorted(folders.items())
        if group != "hydra"
    )


def _list_settings(overrides: Sequence[str]) -> str:
    config = resolved(compose_node(overrides))
    text = OmegaConf.to_yaml(redact(config, secret_values(config)))
    text = re.sub(r"(?m)^ +(_target_|name):.*\n", "", text)  # choosing a group sets these
    text = re.sub(r"(?m)^\w+:\n(?! )", "", text)  # sections that are now empty
    return textwrap.indent(text, "  ")
