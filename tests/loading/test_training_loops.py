"""What training loops do to a loader: stop on the last batch, resume, resize, and never mask."""

import json
import subprocess
import sys
import time
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from harness import HarnessError, open_loader
from tests.support.command import Command, wait_for
from tests.support.corpora import documents, stream, write_corpus
from tests.support.images import photos, write_files
from tests.support.loading import CPU_BACKENDS, ids_of, real_ids, small_loader
from tests.support.ranks import LOADERS, audit, custom

TRAINING = LOADERS.with_name("training.py")
NINE = TensorDataset(torch.arange(9.0)[:, None], torch.arange(9))


def numbers(*overrides, dataset=range(40), **ranks):
    options = "batch_size=4", "backend.workers=0", "device=cpu"
    return open_loader(*options, *overrides, dataset=dataset, **ranks)


def values(batches):
    return [value for batch in batches for value in batch.tolist()]


def stored(loader):
    return json.loads(json.dumps(loader.state_dict()))


def test_the_last_batch_ends_the_epoch():
    with numbers() as stopping, numbers() as exhausting:
        for epoch in range(3):
            assert values(islice(stopping, len(stopping))) == values(exhausting)
            assert stopping.state_dict()["epoch"] == epoch + 1


def test_a_state_from_the_last_batch_serves_both_kinds_of_loop():
    with numbers() as loader:
        list(islice(loader, len(loader)))
        state, following = stored(loader), values(loader)
        loader.load_state_dict(state)
        assert values(loader) == following
        loader.load_state_dict(state)
        loader.set_epoch(0)  # as a loop does that saved its own count of epochs
        assert values(loader) == []
        loader.set_epoch(1)
        assert values(loader) == following


@pytest.mark.slow
def test_lightning_gets_a_new_order_in_each_epoch():
    import lightning

    seen = []

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            seen.extend(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with numbers() as loader, numbers() as plain:
        lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(Model(), loader)
        assert seen == values(plain) + values(plain) and seen[:40] != seen[40:]
        seen.clear()
        few = {"limit_train_batches": 2, "max_epochs": 2}
        lightning.Trainer(accelerator="cpu", **few, **quiet).fit(Model(), loader)
        assert seen == values(plain)[:8] + values(plain)[:8]


def test_a_loaded_position_is_kept_until_a_batch_is_taken():
    with numbers() as loader:
        batches = iter(loader)
        first = values(islice(batches, 3))
        state, rest = stored(loader), values(batches)
        loader.load_state_dict(state)
        iter(loader)
        assert values(islice(loader, 1)) == rest[:4]
        loader.set_epoch(0)
        assert values(loader) == first + rest


def test_the_loop_after_a_break_gets_the_next_epoch():
    with numbers() as breaking, numbers() as whole:
        for epoch in range(3):
            assert values(islice(breaking, 3)) == values(whole)[:12]
            assert (stored(breaking)["epoch"], stored(breaking)["position"]) == (epoch, 3)
        breaking.set_epoch(3)
        assert (stored(breaking)["epoch"], stored(breaking)["position"]) == (3, 0)


def test_setting_the_running_epoch_does_not_end_its_loop():
    with numbers() as loader:
        steps = [loader.set_epoch(0) for _ in islice(loader, 20)]
    assert len(steps) == 10


class Growing:
    size = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.size


def test_workers_see_what_the_loop_changed_between_epochs():
    dataset = Growing()
    with numbers("backend.workers=1", dataset=dataset) as loader:
        for dataset.size in (128, 160, 224):
            assert values(loader) == [dataset.size] * 8


def test_a_dataset_that_has_grown_is_refused():
    dataset = list(range(8))
    with numbers(dataset=dataset) as loader:
        dataset.append(8)
        with pytest.raises(HarnessError, match=r"had 8 samples.* now has 9"):
            iter(loader)


class Curriculum(Growing):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = self.size = epoch


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_is_told_the_epoch_unless_the_loop_tells_it(workers):
    dataset = Curriculum()
    with numbers(f"backend.workers={workers}", dataset=dataset) as loader:
        assert [values(loader)[0] for _ in range(3)] == [0, 1, 2]
        dataset.set_epoch(7)
        assert values(loader) == [7] * 8


def test_a_state_of_another_split_is_refused():
    with numbers(dataset=Subset(NINE, [0, 1, 2])) as loader:
        state = stored(loader)
    with numbers(dataset=Subset(NINE, [0, 1, 5])) as loader:
        with pytest.raises(HarnessError, match="another data"):
            loader.load_state_dict(state)


def test_a_filler_is_never_a_sample_that_the_sampler_holds_out():
    sampler = "sampler=custom", f"sampler.target={TRAINING}:last_three"
    for padding in ("short", "repeat"):
        with numbers(*sampler, f"padding={padding}", rank=3, world_size=4) as loader:
            assert set(values(loader)) <= {37, 38, 39} and loader.sample_id.max() == -1


@pytest.mark.slow
def test_videos_are_resized_twice_and_keep_their_pixels(h264):
    def take(world_size, batch_size, state, steps):
        for rank in range(world_size):
            options = f"batch_size={batch_size}", "backend.workers=0", *augmented
            with small_loader(h264, *options, rank=rank, world_size=world_size) as loader:
                if state:
                    with pytest.raises(HarnessError, match=r"world_size.*strict=False"):
                        loader.load_state_dict(state)
                    loader.load_state_dict(state, strict=False)
                for batch in islice(loader, steps):
                    pairs = zip(batch["sample_id"].tolist(), batch["video"], strict=True)
                    seen.extend(pair for pair in pairs if pair[0] >= 0)
                saved = stored(loader)
        return saved

    augmented, seen = ("data.clips_per_video=9", "data.fit=random_crop", "data.flip=0.5"), []
    take(1, 8, None, None)
    whole, seen = dict(seen), []
    state = take(2, 4, take(3, 3, take(2, 3, None, 2), 1), None)
    assert sorted(id_ for id_, _ in seen) == list(range(36))
    assert all(torch.equal(clip, whole[id_]) for id_, clip in seen)
    assert (state["epoch"], state["position"], state["bookmark"]) == (1, 0, None)


@pytest.mark.slow
def test_a_stream_is_resized_twice_from_the_states_of_all_ranks(tmp_path):
    for number in range(6):
        write_corpus(tmp_path / f"{number}.txt", documents(10 + number))

    def take(world_size, batch_size, states, steps):
        saved = []
        for rank in range(world_size):
            options = f"batch_size={batch_size}", "sampler.interleave=2", "backend.workers=0"
            with stream(tmp_path, *options, rank=rank, world_size=world_size) as loader:
                if len(states) > 1:
                    with pytest.raises(HarnessError, match="list of the states of all"):
                        loader.load_state_dict(states[0], strict=False)
                if states:
                    loader.load_state_dict(states, strict=False)
                seen.extend(real_ids(islice(loader, steps)))
                saved.append(stored(loader))
        return saved

    seen = []
    take(1, 64, [], None)
    whole, seen = sorted(seen), []
    take(4, 50, take(3, 16, take(2, 32, [], 3), 2), None)
    assert sorted(seen) == whole


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_padding_repeats_real_samples(tmp_path, backend):
    options = "data=image_folder", "batch_size=5", "padding=repeat", f"backend={backend}"
    folder, real = write_files(tmp_path, photos()), []
    with small_loader(folder, *options[:1], "batch_size=21", f"backend={backend}") as loader:
        (whole,) = loader
        images = dict(zip(whole["sample_id"].tolist(), whole["image"], strict=True))
    for rank in (0, 3):  # the second gets a last batch of nothing but padding
        with small_loader(folder, *options, rank=rank, world_size=4) as loader:
            for batch in loader:
                assert batch["label"].min() >= 0
                for id_, image in zip(batch["sample_id"].tolist(), batch["image"], strict=True):
                    assert torch.equal(image, images[id_])
                real.append(int((loader.sample_id >= 0).sum()))
    assert real == [5, 1, 5, 0]


def test_padding_repeats_a_streams_rows(tmp_path):
    with stream(write_corpus(tmp_path / "a.txt", documents(3)), "padding=repeat") as loader:
        *_, last = loader
        assert last["sample_id"].min() >= 0 and loader.sample_id.min() == -1


@pytest.mark.parametrize(("padding", "rows"), [("short", 1), ("mask", 1), ("repeat", 4)])
def test_a_tuples_filler_can_be_told_from_a_sample(padding, rows):
    with numbers(f"padding={padding}", dataset=NINE, rank=1, world_size=2) as loader:
        batches = [(y.tolist(), loader.sample_id.tolist()) for _, y in loader]
    assert batches[0][0] == batches[0][1]
    assert (len(batches[1][0]), batches[1][1]) == (rows, [-1] * rows)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: open_loader(NINE), "not a TensorDataset.*dataset="),
        (lambda: open_loader(dataset=DataLoader(NINE)), "a DataLoader is none"),
        (lambda: numbers("data=motion"), "leave data=motion out"),
        (lambda: open_loader("data=image_folder"), "needs data.path.*data.generated=true"),
        (lambda: open_loader("data=motion", "+data.pth=a"), "data.pth is not a setting"),
        (lambda: numbers("+batchsize=1"), "batchsize is not a setting"),
        (lambda: numbers("sampler=custom"), "needs sampler.target"),
        (
            lambda: numbers("sampler=custom", f"sampler.target={TRAINING}:overshoots"),
            "from 0 to 39",
        ),
    ],
)
def test_a_wrong_call_says_what_to_pass(call, message):
    with pytest.raises(HarnessError, match=message):
        call()


def test_a_dataset_with_other_arguments_is_refused_by_name():
    with open_loader(*custom("Swapping", "backend.workers=0", noisy=False)) as loader:
        state = stored(loader)
    with open_loader(*custom("Swapping", "backend.workers=0", noisy=True)) as loader:
        with pytest.raises(HarnessError, match=r"another data\.args"):
            loader.load_state_dict(state)


@pytest.mark.parametrize("name", ["Shuffled", "Split", "batches"])
def test_a_users_sampler_is_split_reshuffled_and_leaves_the_generators_alone(name):
    before, epochs = torch.get_rng_state(), [[], []]
    for rank in range(2):
        target = "sampler=custom", f"sampler.target={TRAINING}:{name}"
        with numbers(*target, rank=rank, world_size=2) as loader:
            for epoch in epochs:
                epoch += values(loader)
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(40)) and epochs[0] != epochs[1]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "verdict", "kinds"),
    [
        ("skips_one", "fail", {"missing"}),
        ("Shuffled", "pass", set()),
        ("balanced", "pass", {"missing", "duplicated"}),
    ],
)
@pytest.mark.slow
def test_a_users_sampler_is_audited(tmp_path, name, verdict, kinds):
    data = "data=image_folder", f"data.path={write_files(tmp_path, photos())}", "data.size=8"
    sampler = "sampler=custom", f"sampler.target={TRAINING}:{name}"
    report = audit(*data, *sampler, "batch_size=4", "backend.workers=0", ranks=2)
    assert (report.audit.verdict, {f.kind for f in report.audit.findings}) == (verdict, kinds)
    assert "resized" in report.notes.details["resume_s"]


@pytest.mark.dali
@pytest.mark.slow
def test_a_killed_dali_worker_is_an_error(h264):
    with small_loader(h264, "backend=dali_cpu", "data.step=1", "batch_size=1") as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(1)  # so that the workers wait for work, as they do in a long training step
        loader.batcher.backend._workers[0].kill()
        with pytest.raises(HarnessError, match="worker died"):
            ids_of(batches), ids_of(loader)


@pytest.mark.slow
def test_the_video_example_is_killed_on_two_ranks_and_finishes_on_one(tmp_path):
    example = LOADERS.parents[2] / "examples/train_video.py", tmp_path / "motion"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    first = Command(tmp_path, *example, "--epochs=1000", launcher=torchrun, default_folder=True)
    wait_for(lambda: "step 10:" in first.output)
    for process in first.processes():
        process.kill()
    first.finish()
    epochs = torch.load(tmp_path / "motion/checkpoint.pt")["loader"]["epoch"] + 10
    command = [sys.executable, *example, f"--epochs={epochs}"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[0].startswith("resuming after step")
    assert int(lines[-1].removeprefix("validation accuracy: ").removesuffix("%")) > 90
