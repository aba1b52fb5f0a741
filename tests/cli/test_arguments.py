import sys

import pytest

from harness.config.compose import compose
from tests.support.command import run

IMPORTS = (sys.executable, "-X", "importtime", "-m", "harness")


@pytest.mark.parametrize(
    ("argument", "code", "message"),
    [
        ("--help", 0, "backend: dali_cpu, dali_gpu, torch_loader"),
        ("backend.wrkers=2", 2, "Did you mean backend.workers?"),
        ("measure.cache=hot", 2, "use one of warm, cold"),
    ],
)
def test_help_and_mistakes_are_answered_without_heavy_imports(tmp_path, argument, code, message):
    output = run(tmp_path, argument, launcher=IMPORTS, expect=code).output
    assert message in output
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "hydra" in imported
    assert imported.isdisjoint({"torch", "av", "nvidia.dali", "scipy", "wandb"})


@pytest.mark.parametrize(
    "path",
    ["/数据/date=2024", "2024_01", "~/a b", "a,b", "[x] (1)#é", "it's", 'a"b', "C:\\new\\", "true"],
)
def test_paths_are_taken_as_typed(path):
    assert compose([f"data.path={path}"]).data.path == path


def test_a_path_quoted_for_hydra_works_too():
    assert compose(["data.path='/a,b'"]).data.path == "/a,b"
    assert compose(["data.path=null"]).data.path is None


def test_the_reference_experiment_is_the_classic_benchmark():
    config = compose(["experiment=bdd_reference"])
    data, sampler = config.data, config.sampler
    assert (config.backend.name, sampler.name, sampler.stick_to_shard) == (
        "dali_gpu",
        "native",
        True,
    )
    assert (data.clip_shape, data.stride, data.dtype) == ((4, 224, 224, 3), 1, "float32")
    assert (config.batch_size, config.measure.epochs, data.dali_reader) == (256, 1, "video_resize")
