"""Which of DALI's readers fetches images from S3."""

import pytest

from harness.config.compose import compose
from harness.loading.data.image_folder import dali_graphs
from harness.system.progress import Progress
from tests.support.images import photos
from tests.support.s3 import point_at, serving, upload


@pytest.mark.s3
@pytest.mark.slow
def test_dalis_own_reader_is_used_on_s3_only_if_asked_for(tmp_path, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "")  # so that it is put back
    monkeypatch.setattr(dali_graphs, "_first_environment", {})  # no pipeline is built here
    with serving(tmp_path) as server:
        point_at(server)
        data = "data=image_folder", "backend=dali_cpu", f"data.path={upload(server, photos(2))}"

        def graphs(*overrides):
            workload = compose([*data, *overrides]).open_workload(Progress(), refresh=True)
            return workload.dali_graphs("cpu", sharded="sampler=native" in overrides)

        assert "the default on S3" in graphs()
        for override in ("data.dali_reader=file", "sampler=native"):
            assert graphs(override).notes.details["dali_reader"] == "readers.file"
