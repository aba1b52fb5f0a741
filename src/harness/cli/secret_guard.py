"""A Hydra callback: the only hook between composing a run's config and saving it."""

from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from harness.config.secrets import refuse_literal_secrets
from harness.report.terminal import print_error
from harness.system.errors import InputError


class SecretGuard(Callback):
    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        try:
            refuse_literal_secrets(OmegaConf.to_container(config))
        except InputError as error:
            print_error(str(error))
            raise SystemExit(error.exit_code) from None  # Hydra would turn an error into a warning
