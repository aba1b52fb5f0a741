"""A DataLoader is counted, timed and audited wherever it hides, and nothing is guessed silently."""

import pytest

from harness import HarnessError
from tests.support.command import run
from tests.support.ranks import LOADERS, audit, bench, custom

SET_EPOCH = "data.set_epoch=true"
ONE_EPOCH = "measure.epochs=1"
slow = pytest.mark.slow


def hidden(name, *overrides, **args):
    return custom(f"{LOADERS.with_name('hidden_loaders.py')}:{name}", *overrides, **args)


def found(report):
    return {(finding.kind, finding.severity, finding.count) for finding in report.audit.findings}


@pytest.mark.parametrize(
    ("name", "args", "samples"),
    [
        ("Prefetcher", {"copies": True, "noisy": True}, 250),
        pytest.param("Prefetcher", {}, 250, marks=slow),
        pytest.param("subclass", {}, 250, marks=slow),
        pytest.param("Threaded", {}, 250, marks=slow),
        pytest.param("halved", {}, 256, marks=slow),
        pytest.param("chained", {}, 256, marks=slow),
    ],
)
def test_a_wrapped_loader_is_seen_whole(name, args, samples):
    report = audit(*hidden(name, SET_EPOCH, **args), ranks=2)
    assert (report.audit.verdict, found(report)) == ("pass", set()), report.notes
    assert (report.audit.expected, report.audit.delivered) == (samples, samples)
    assert report.notes.details["unchecked"] == ["split_overlap"]

    timed = bench(*hidden(name, ONE_EPOCH, "data.rebuild=true", "backend.workers=2", **args))
    assert (timed.trial.samples, timed.notes.details["workers"]) == (samples, 2)
    assert timed.trial.amounts["transform_ns"] and timed.trial.amounts["main_transform_ns"]
    assert ("counted_by" in timed.notes.details) == (name == "halved")


@pytest.mark.parametrize(
    ("target", "delivered", "findings"),
    [
        (hidden("Prefetcher", SET_EPOCH, drop_last=True), 224, {("missing", "warning", 26)}),
        (hidden("Prefetcher", SET_EPOCH, loses_last=True), 224, {("missing", "failure", 26)}),
        pytest.param(hidden("twice", SET_EPOCH), 288, {("duplicated", "failure", 32)}, marks=slow),
        pytest.param(hidden("every_other"), 256, set(), marks=slow),
        pytest.param(hidden("sampler_if_distributed", SET_EPOCH), 256, set(), marks=slow),
    ],
    ids=["drop_last", "loses a batch", "repeats a batch", "skips batches", "conditional sampler"],
)
def test_the_audit_judges_what_the_wrapper_passes_on(target, delivered, findings):
    report = audit(*target, ranks=2)
    assert (report.audit.delivered, found(report)) == (delivered, findings)
    assert report.audit.expected in (250, 256)


@slow
def test_a_wrapper_may_go_round_for_ever():
    report = audit(*hidden("for_ever", "audit.budget_s=3"), ranks=2)
    assert (report.audit.verdict, found(report)) == ("partial", set())
    assert bench(*hidden("for_ever", "measure.seconds=0.3"), ranks=2).trial.audit.findings == []


@pytest.mark.parametrize(
    ("kind", "pick"),
    [
        ("tuple", "1"),
        ("dict", "val"),
        ("object", "val"),
        ("nested", "0.val"),
        ("datasets", "1"),
        ("lists", "1"),
    ],
)
def test_several_loaders_are_refused_until_one_is_picked(kind, pick):
    with pytest.raises(HarnessError, match=f"several things.*data.pick={pick[0]}"):
        bench(*hidden("train_and_val", ONE_EPOCH, kind=kind))
    picked = hidden("train_and_val", ONE_EPOCH, f"data.pick={pick}", kind=kind)
    assert bench(*picked).trial.samples == 24


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (hidden("train_and_val", "data.pick=test", kind="dict"), r"not among.*=train \(DataLoader"),
        (hidden("sharded", "data.pick=0"), "only a DataLoader"),
        (hidden("get_batch"), "looks like one batch.*data.per_batch=true"),
        (hidden("get_dict"), "looks like one batch.*data.per_batch=true"),
        (hidden("seeded_get_batch"), "gives a function.*data.per_batch=true"),
        (hidden("get_batch", "data.per_batch=true", ONE_EPOCH), "has no epochs"),
        (hidden("Batches"), "looks like a batch of 16.*data.per_batch=true"),
        (hidden("with_argparse", required=True), r"sys.exit\(2\).*no arguments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_names_the_key_to_set(target, message):
    with pytest.raises(HarnessError, match=message):
        bench(*target)


@pytest.mark.parametrize(
    ("target", "samples"),
    [
        (hidden("Batches", "data.per_batch=true", "backend.workers=0"), 250),
        (hidden("IndexedBatches", "data.per_batch=true"), 256),
        (hidden("IndexedBatches", "data.per_batch=false"), 16),
        (hidden("hub_batches", "backend.workers=0"), 250),
        (hidden("with_argparse"), 48),
        (hidden("from_args", **{"args.data.size": 40, "args.batch_size": 8}), 40),
        (hidden("from_args", **{"data.size": 40, "batch_size": 8}), 40),
    ],
    ids=lambda value: value[1].rpartition(":")[2] if isinstance(value, tuple) else "",
)
def test_an_epoch_is_counted_exactly(target, samples):
    assert bench(*target, ONE_EPOCH).trial.samples == samples


def test_indexed_items_that_look_like_batches_are_marked():
    notes = bench(*hidden("IndexedBatches", ONE_EPOCH)).notes
    assert notes.details["counted_by"] and "data.per_batch=true" in notes.warnings[-1]


@pytest.mark.slow
def test_a_batch_function_is_called_for_each_batch_and_its_count_is_marked(tmp_path):
    options = "data.per_batch=true", "measure.seconds=0.2", "measure.repeats=1"
    command = run(tmp_path, *hidden("get_batch", *options))
    (trial,) = command.result["trials"]
    assert trial["samples"] == 12 * trial["steps"]
    (rate,) = (line for line in command.output.splitlines() if "samples/s" in line)
    assert "a guess" in rate


@pytest.mark.parametrize(("fixed", "verdict"), [(False, "fail"), (True, "partial")])
@pytest.mark.slow
def test_ranks_that_draw_the_same_random_offsets_are_found(fixed, verdict):
    report = audit(*hidden("seeded_get_batch", "data.per_batch=true", fixed=fixed), ranks=2)
    assert report.audit.verdict == verdict
    assert [finding.kind for finding in report.audit.findings] == ["duplicated"] * (not fixed)


@slow
@pytest.mark.parametrize("plain_module", [False, True])
def test_lightnings_loaders_run_side_by_side(plain_module):
    timed = bench(*hidden("several", ONE_EPOCH, plain_module=plain_module))
    assert timed.trial.samples == 8 * (8 + 4)  # the small one goes round twice
    assert "counted_by" not in timed.notes.details
    picked = hidden("several", ONE_EPOCH, "data.pick=small", plain_module=plain_module)
    assert bench(*picked).trial.samples == 16


@slow
def test_lightnings_loaders_are_audited_one_by_one(tmp_path):
    report = run(tmp_path, "task=audit", *hidden("several"), "ranks=2").result["audit"]
    assert (report["verdict"], report["expected"], report["delivered"]) == ("pass", 80, 80)


@pytest.mark.parametrize("fixed", [False, pytest.param(True, marks=slow)])
def test_workers_that_are_seeded_by_their_number_alone(fixed):
    findings = audit(*hidden("seeded_workers", SET_EPOCH, fixed=fixed), ranks=2).audit.findings
    messages = [finding.message.split(" from")[0] for finding in findings]
    assert messages == ["Every rank and every epoch draws the same random numbers"] * (not fixed)


@pytest.mark.parametrize(
    ("how", "verdict", "missing"),
    [
        ("recursion", "fail", 20),
        ("loop", "fail", 20),
        ("helper", "unchecked", 0),
        ("sound", "pass", 0),
    ],
)
def test_a_swap_among_random_samples_never_passes(how, verdict, missing):
    report = audit(*hidden("retrying", how=how)).audit
    assert (report.verdict, report.missing) == (verdict, missing)


def test_a_state_dict_that_only_passes_the_call_on_is_not_resumed():
    report = audit(*hidden("PassesStateOn", SET_EPOCH))
    assert (report.audit.verdict, report.notes.details["has_state"]) == ("pass", False)
    assert any("not tested" in line and "AttributeError" in line for line in report.notes.warnings)


@slow
def test_a_loader_that_blocks_ends_the_audit_and_names_the_stage(tmp_path):
    result = run(
        tmp_path, "task=audit", *hidden("BlocksWhenResumed", "audit.budget_s=5"), expect=1
    ).result
    assert result["status"] == "timeout"
    assert "audit.budget_s=5 had run out, while resuming in mid-epoch" in result["error"]


@pytest.mark.parametrize(("how", "given"), [("drops", 64), ("unpacks", 4)])
def test_a_collate_function_that_changes_the_count_is_pointed_out(how, given):
    timed = bench(*hidden("collated", ONE_EPOCH, how=how))
    assert timed.trial.samples == given and "collate" in timed.notes.details["counted_by"]
    assert any("data.per_batch=true" in warning for warning in timed.notes.warnings)
    assert bench(*hidden("collated", ONE_EPOCH, "data.per_batch=true", how=how)).trial.samples == 60


def test_a_wrapper_may_group_ready_batches():
    timed = bench(*hidden("InPairs", ONE_EPOCH))
    assert (timed.notes.details["epoch_steps"], timed.trial.audit.findings) == (8, [])
    assert "counted_by" in timed.notes.details
    assert found(audit(*hidden("InPairs"))) == set()
