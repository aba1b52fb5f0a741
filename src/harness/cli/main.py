"""`python -m harness`: Hydra's command line, with our messages and exit statuses."""

import os
import re
import sys
import time
from functools import cache

import hydra
from omegaconf import DictConfig, OmegaConf

from harness.cli.help import help_text
from harness.config.compose import shipped_folder
from harness.config.mistakes import explained
from harness.config.quoting import quote_paths
from harness.config.schema import register_schemas
from harness.contracts.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, HarnessError
from harness.report.terminal import print_error


def main(arguments: list[str]) -> int:
    exit_codes = [0]

    def task(composed: DictConfig) -> None:
        from harness.cli.job import run_job  # --help and a mistyped key don't wait for this

        exit_codes.append(run_job(composed))

    register_schemas()
    OmegaConf.register_new_resolver("harness_run_name", _run_name, replace=True)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, where it would print and exit 1
    sys.argv = ["python -m harness", *quote_paths(arguments, sweeping=False)]
    try:
        if {"--help", "-h"} & set(arguments):
            print(help_text([argument for argument in arguments if re.match(r"[\w.]+=", argument)]))
            return 0
        with explained():
            hydra.main(str(shipped_folder("conf")), "config", version_base="1.3")(task)()
    except HarnessError as error:
        print_error(str(error))
        return error.exit_code
    except OSError as error:
        print_error(f"{error}. If that is the output folder, set hydra.run.dir to a writable one.")
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print_error("Interrupted by Ctrl-C.")
        return EXIT_INTERRUPTED
    return max(exit_codes)


@cache
def _run_name() -> str:
    """The process id keeps apart runs that start in the same second."""
    return f"{time.strftime('%Y-%m-%d/%H-%M-%S')}-{os.getpid()}"
