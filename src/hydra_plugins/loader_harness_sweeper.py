"""The harness's sweeper. Hydra accepts plugins only from this namespace.

Every Hydra program in the environment imports this file, so it imports nothing until it is used.
"""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class HarnessSweeper(Sweeper):
    """A sweeper that hands the whole sweep to `harness.cli.sweep`."""

    def __init__(self, params: dict[str, str] | None) -> None:
        self._params = [f"{key}={values}" for key, values in (params or {}).items()]

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config

    def sweep(self, arguments: list[str]) -> None:
        from harness.cli.sweep import run_sweep

        assert self.hydra_context is not None and self.config is not None
        if exit_code := run_sweep(self.hydra_context, self.config, self._params + arguments):
            raise SystemExit(exit_code)
