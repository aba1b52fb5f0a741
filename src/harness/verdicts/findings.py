"""Wording a finding, so that the messages of all checks have one form."""

from collections.abc import Iterable, Sequence

from harness.evidence.epoch_log import EpochLog, key_kind_of
from harness.loading.plan import Ids
from harness.results.result import Finding

MAX_EXAMPLES = 5
_MAX_LISTED = 8  # ranks or workers in a message


def make_finding(
    kind: str,
    what: str,
    fix: str,
    *,
    fails: bool,
    count: int | None = None,
    examples: Iterable[object] = (),
    ranks: Iterable[int] = (),
    workers: Iterable[int] = (),
) -> Finding:
    """Return a finding whose message reads "WHAT, such as EXAMPLES (RANKS; WORKERS). FIX"."""
    shown = [str(example) for example in examples][:MAX_EXAMPLES]
    ranks, workers = sorted(set(ranks)), sorted(set(workers))
    places = []
    if ranks:
        places.append(_list_numbers("rank", ranks))
    if workers:
        places.append(_list_numbers("worker", workers))
    where = f" ({'; '.join(places)})" if places else ""
    such_as = f", such as {', '.join(shown)}" if shown else ""
    return Finding(
        kind=kind,
        message=f"{what}{such_as}{where}. {fix}",
        severity="failure" if fails else "warning",
        count=count,
        examples=shown,
        ranks=ranks,
        workers=workers,
        fix=fix,
    )


def _list_numbers(noun: str, numbers: Sequence[int]) -> str:
    plural = "s" if len(numbers) > 1 else ""
    more = f" and {len(numbers) - _MAX_LISTED:,} more" if len(numbers) > _MAX_LISTED else ""
    return f"{noun}{plural} {', '.join(map(str, numbers[:_MAX_LISTED]))}{more}"


def describe_keys(keys: Ids, logs: Sequence[EpochLog]) -> list[str]:
    """Name samples as the user knows them, such as "id 7". A bare hash is left out."""
    if not any(log.id_names for log in logs):
        key_kind = key_kind_of(logs)
        return [] if key_kind == "content" else [f"{key_kind} {key}" for key in keys.tolist()]
    descriptions = []
    for key in keys.tolist():
        names = [log.id_names[key] for log in logs if key in log.id_names]
        if names:
            descriptions.append(f"id {names[0]}")
    return descriptions
