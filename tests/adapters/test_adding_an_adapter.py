"""What an adapter has to do, and what it learns from other libraries' private parts."""

import datasets

from harness.adapters import opening
from harness.adapters.iterable import IterableAdapter
from harness.adapters.loader_settings import shuffles_by_epoch
from harness.config.compose import compose
from harness.system.placement import Placement
from harness.system.progress import Progress


def test_a_new_kind_of_loader_needs_one_function_and_one_line(tmp_path, monkeypatch):
    (tmp_path / "feeder.py").write_text("class Feeder:\n    batches = [[1, 2, 3], [4]]")

    def adapt(target):
        is_feeder = target.package_of_base("Feeder")
        return target.adapt_loader(target.value.batches) if is_feeder else None

    monkeypatch.setattr(opening, "ADAPTERS", (adapt, *opening.ADAPTERS))
    config = compose(["data=custom", f"data.target={tmp_path}/feeder.py:Feeder", "device=cpu"])
    adapter = opening.open_adapter(config, Placement(0, 1, 0, 1, 1), Progress())
    assert isinstance(adapter, IterableAdapter)
    assert [record.samples for record in adapter.epoch(0)] == [3, 1]


def test_a_hugging_face_stream_shows_whether_it_shuffles():
    """If this fails, `datasets` has changed a private part: mend hugging_face_internals.py."""
    stream = datasets.Dataset.from_dict({"id": [1, 2]}).to_iterable_dataset()
    assert not shuffles_by_epoch(stream.map(dict))
    assert shuffles_by_epoch(stream.shuffle(seed=0).map(dict))
