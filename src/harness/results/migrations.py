"""Bringing a stored result up to date as it is read. The file on disk is never changed.

All knowledge of earlier releases' results is here, so that other code sees only today's form.
"""

from harness.results.details import WORKER_KINDS, SweepJob
from harness.results.result import FINDING_KINDS, Result
from harness.results.settings import default_settings, flatten, job_key, keys_of

# The keys whose defaults have changed since each release. A job's key leaves defaults out, so a
# change of default must be listed here, or a resumed sweep would mix the old value with the new.
_CHANGED_DEFAULTS = {"0.1.0": ("padding", "data.dali_reader")}
_CHANGED_FOR_CUSTOM_DATA = {
    "0.1.0": ("backend.persistent", "backend.prefetch", "backend.pin_memory")
}
_FASTER_FROM = 1.05  # the speed-up that the tuner called faster when it stored no reason
# All that a watch checked when it stored no `not_checked`.
_FIRST_WATCH_KINDS = (
    *("missing", "duplicated", "uneven_steps", "same_order_every_epoch", "poor_shuffle"),
    *WORKER_KINDS,
)


def migrate(result: Result) -> None:
    """Fill in the fields that a result from an earlier release lacks."""
    details, data = result.details, result.config.get("data")

    if isinstance(data, dict) and data.get("name") == "zoe_mix" and data.get("too_long") is None:
        data["too_long"] = data.get("on_error")  # which is what a null meant

    backend = result.config.get("backend")
    is_custom = isinstance(data, dict) and data.get("name") == "custom"
    if is_custom and isinstance(backend, dict) and "in_order" not in backend:
        is_typed = "backend.threads" in keys_of(result.overrides)
        if backend.get("threads") == 1 and not is_typed:
            backend["threads"] = None  # that default left the user's thread pools alone

    count = (details.available or "").partition(" ")[0].replace(",", "")  # as in "1,024 images"
    if details.available_count is None and count.isdecimal() and len(count) < 20:
        details.available_count = int(count)

    if (tune := details.tune) and tune.gain and tune.reason is None and tune.speedup is not None:
        tune.reason = "faster" if tune.speedup >= _FASTER_FROM else "cheaper"

    if details.sweep:
        _identify_job(result, details.sweep)


def kinds_not_checked(watched: Result) -> list[str]:
    """Return the kinds of finding that a watched run did not look for."""
    audit = watched.audit
    if audit.delivered is None:
        return list(FINDING_KINDS)
    if "not_checked" in audit.model_fields_set:
        return audit.not_checked
    return [kind for kind in FINDING_KINDS if kind not in _FIRST_WATCH_KINDS]


def _identify_job(result: Result, sweep: SweepJob) -> None:
    """Give a sweep's job the key that this release would give it, and note its former defaults."""
    versions = result.env.get("versions")
    release = versions.get("loader-harness") if isinstance(versions, dict) else None
    changed: tuple[str, ...] = _CHANGED_DEFAULTS.get(str(release), ())
    settings, typed = flatten(result.config), keys_of(result.overrides)
    if settings.get("data") == "custom":
        changed += _CHANGED_FOR_CUSTOM_DATA.get(str(release), ())
    if sweep.job_key and not changed:
        return
    defaults = default_settings(settings)
    sections = {key.partition(".")[0] for key in defaults if "." in key}

    def is_retired(key: str) -> bool:
        """Say whether a key holds the default of a setting that no longer exists."""
        is_in_schema = key.count(".") == 1 and key.partition(".")[0] in sections
        return is_in_schema and key not in defaults and key not in typed

    settings = {key: value for key, value in settings.items() if not is_retired(key)}
    sweep.job_key = job_key(settings, result.overrides, result.world_size)
    for key in changed:
        if key in settings and key not in typed and settings[key] != defaults.get(key):
            sweep.former_defaults = sweep.former_defaults | {key: settings[key]}
