"""If one of these fails after an upgrade of Hydra, mend config/hydra_private.py."""

from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser

import harness
from harness.config import hydra_private


def test_a_config_is_composed_without_hydras_global_state(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 0\nbatch_size: 8\n")
    composed = hydra_private.load_config(tmp_path, ["seed=3"])
    assert (composed.seed, composed.batch_size) == (3, 8)
    assert composed.hydra.overrides.task == ["seed=3"]
    assert not GlobalHydra.instance().is_initialized()


def test_a_sweep_expands_to_every_combination_with_the_last_key_fastest():
    overrides = OverridesParser.create().parse_overrides(["a=1,2", "b=x", "c=range(2)"])
    assert hydra_private.expand_sweep(overrides) == [
        ["a=1", "b=x", "c=0"],
        ["a=1", "b=x", "c=1"],
        ["a=2", "b=x", "c=0"],
        ["a=2", "b=x", "c=1"],
    ]


def test_no_other_module_uses_hydras_private_parts():
    sources = Path(harness.__file__).parents[1]
    files = [*sources.glob("harness/**/*.py"), *sources.glob("hydra_plugins/loader_harness*.py")]
    users = [path for path in files if "hydra._internal" in path.read_text("utf-8")]
    assert users == [Path(hydra_private.__file__)]
