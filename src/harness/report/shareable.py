"""The form of a result that may leave the machine. W&B and the page get nothing else.

No list of secrets can be complete, so this form is built from a list of what is allowed:
`_Sharing.allowed`. A field that is not listed there is not shared. Before you list a new one, ask
whether it can hold anything from the data or from the user's command.

Messages need a rule of their own, `own_words`. A message is our wording with values filled in, and
a value can be anything: a row of the data, a word of the user's command, the text of their
exception. So what is allowed there is the string literals of this package, and the rest is left
out. A new message is therefore safe without any care from its author.
"""

import builtins
import re
import shlex
from collections.abc import Callable, Collection, Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, NamedTuple

import yaml

from harness.report.comparison import Comparison, compare
from harness.results.command import program_and_script
from harness.results.details import Details, WatchedLoader
from harness.results.result import RESULT_FILE, Result
from harness.results.settings import flatten
from harness.system.shipped import shipped_folder

# What becomes of a value: a function of it, or for an object the rule of each allowed field.
_Rule = Callable[[Any], Any] | dict[str, "_Rule"]

# Enough for 64, 0.95 and 3e-4, and too short for a key.
_SMALL_NUMBER = re.compile(r"[-+]?(\d{1,4}(\.\d{0,2})?|\d?\.0{0,8}\d{1,4})([eE][-+]?\d\d?)?")
_LONG_OPTION = re.compile(r"--[A-Za-z][\w.-]*", re.ASCII)
_CONFIG_FLAGS = ("--config-dir", "--config-path", "--config-name")
_URL = re.compile(r"(\w+://)(.*@)?([^?#]*)([?#].*)?", re.DOTALL)
_POSITION = re.compile(r"index \d+|[\d,]+ on rank \d+")  # examples that hold nothing of a sample
_PLACE = re.compile(r".+:\d+")
_SIZE_WORD = re.compile(r"\d+([×,]\d+)*|(b?float|u?int|complex)\d+|bool")

OMITTED = "…"

_PHRASE_WORDS = 3
# A path or a dotted key is one word, so no part of a file's name passes for a word of ours.
_LETTERS = r"""[^\s.,:;=()\[\]{}<>'"`…]+"""
_WORD = re.compile(rf"{_LETTERS}(?:[.,']{_LETTERS})*")
# We write large counts with commas. A long run of digits is more likely an id from the data.
_NUMBER = r"(\d{1,4}|\d{1,3}(,\d{3})+)(\.\d{1,6})?(e[-+]\d\d)?"
_FIGURE = re.compile(rf"[-+]?{_NUMBER}([–×x]{_NUMBER})?[%×]?")
_QUOTE = re.compile(r"""["`]|(?<!\w)'|'(?!\w)""")
# A literal is split into sentences, so that rewording one leaves the others known in old results.
_SENTENCE_END_OR_FIELD = re.compile(r"(?<=\w)\.\s|\{[\w:.,%!]*\}")


def shareable(result: Result, numbering: dict[str, int] | None = None) -> Result:
    """Return a copy of the result that holds only what is allowed.

    Hidden values all read `<hidden>`. Results that share a `numbering` get `<hidden-1>` and so on,
    so that settings which differ between them still differ.
    """
    rules = _Sharing(result, numbering).allowed()
    return Result.model_validate(_apply(rules, result.model_dump(by_alias=True)))


def shareable_comparison(comparison: Comparison) -> Comparison:
    """Return the same ranking, made from the shareable form of each result."""
    numbering: dict[str, int] = {}
    results = {path: shareable(result, numbering) for path, result in comparison.results.items()}
    problems = []
    for problem in comparison.problems:  # each starts with the path of a result
        path, suffix, cause = problem.partition(".json ")
        problems.append(path + suffix + own_words(cause) if suffix else own_words(problem))
    return compare(results, problems)


def _apply(rule: _Rule, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [_apply(rule, each) for each in value]
    if isinstance(rule, dict):
        return {key: _apply(rule[key], each) for key, each in value.items() if key in rule}
    return rule(value)


def _as_is(names: str) -> dict[str, _Rule]:
    """Allow these fields, which hold figures or names that come from no data and no command."""
    return dict.fromkeys(names.split(), lambda value: value)


class _Sharing:
    """The rules for one result."""

    def __init__(self, result: Result, numbering: dict[str, int] | None) -> None:
        self._overrides, self._numbering = result.overrides, numbering
        self._config = self._setting("", result.config)
        shared = flatten(self._config)
        self._commands = flatten(result.config).get("data.command"), shared.get("data.command")
        # A message may repeat what the shared config says anyway.
        self._setting_words = set(words_of(" ".join(f"{k} {v}" for k, v in shared.items())))
        self._short_files, names = _code_names(result)
        self._advice_words = self._setting_words | set(words_of(" ".join(names)))

    def allowed(self) -> dict[str, _Rule]:
        """Return the list of what is allowed."""
        audit = _as_is("verdict expected delivered missing duplicated padded skipped not_checked")
        audit["findings"] = self._finding
        rank = _as_is(
            "rank host device cores init_s first_batch_s samples seconds wait_s step_s meet_s "
            "cpu_s step_slowdown lost_cpu_s work_ms peak_pss_mb peak_gpu_mb"
        )
        timeline = _as_is("seconds samples_per_s wait_ms")
        timeline["rank_waits"] = _as_is("first_rank last_rank shares")
        trial = _as_is(
            "repeat round samples seconds samples_per_s steps warmup_steps queue_depth epochs "
            "turnover_s starting_s wait_p50_ms wait_p99_ms utilization resident_share idle_share "
            "dali_stage_ms"
        ) | {"audit": audit, "timeline": timeline, "ranks": rank}
        metrics = _as_is(
            "init_s first_batch_s epoch_s wait_p50_ms wait_p99_ms cpu_ms_per_sample peak_pss_mb "
            "peak_gpu_mb utilization idle_share tokens_per_s padding_share mb_per_s "
            "requests_per_sample retries fetched_over_used characters_per_s label_0_share"
        ) | {"samples_per_s": _as_is("mean low high")}
        return _as_is("schema status exit_code started cwd") | {
            "error": self._message,
            "warnings": self._message,
            "overrides": self._override,
            "config": lambda _: self._config,
            "env": _as_is(
                "versions host platform cpu cores usable_cores memory_mb gpus world_size"
            ),
            "metrics": metrics,
            "trials": trial,
            "audit": audit,
            "details": self._allowed_details(),
        }

    def _allowed_details(self) -> dict[str, _Rule]:
        words, advice = self._words, self._advice
        diagnosis = _as_is("more_workers stage_ms workers_busy cores_used cores_per_gpu")
        of_any_loader: dict[str, _Rule] = _as_is("workers bottleneck") | {
            "counted_by": words,
            "diagnosis": diagnosis | {"evidence": advice, "advice": advice},
            "profile": _as_is("function share"),
            # A line's `code` is the user's source text, which may hold a secret.
            "lines": _as_is("line ms function") | {"file": _short_path},
            "transforms": _as_is("name ms") | {"size_in": _size, "size_out": _size},
            "causes": _as_is("cause gain is_upper_bound")
            | {"message": advice, "cure": advice, "place": advice, "code": self._code_to_paste},
            "slow_samples": _as_is("index ms rank"),
            "fields": self._field,
            "straggler": _as_is("rank host wait_share others_wait_share"),
        }
        watched = of_any_loader | _as_is(
            "number job restarts dataset place is_evaluation ranks batches epochs seconds "
            "samples_per_s wait_share shares_loop_with own_wait_share after_s verdict"
        )
        watched |= _as_is("host_wait_share step_ms warmup_s long_steps long_steps_s") | {
            "not_known": words,
            "was_passed_over": bool,
            "stalls": _as_is("at_s time seconds lost_s rank ranks"),
        }
        time_change = _as_is("names ms function is_clear")  # and not its `code`
        changes = _as_is("samples_per_s wait_share step_ms verdict report")
        changes |= _as_is("ratio ratio_low ratio_high loader_ratio") | {
            "lines": time_change,
            "transforms": time_change,
            "findings": _as_is("kind state number loader") | {"why": words},
            "cautions": words,
        }
        tune_trial = _as_is("role setting samples_per_s utilization peak_pss_mb")
        tune = _as_is(
            "gain finished speedup speedup_low speedup_high verdict reason rounds start target "
            "overrides dataloader report"
        ) | {"trials": tune_trial | {"outcome": words}}
        plain = _as_is(
            "index_s samples sample_unit data_fingerprint sample_data limit available "
            "available_count files data_bytes files_too_short sample_shape dtype classes "
            "content_fingerprint records_out_of_range pieces "
            "vocabulary_size device prefetch decoder dali_stages dali_reader dali_pipelines loader "
            "as_is persistent pin_memory is_stream is_endless data_loaders epoch_steps batch_bytes "
            "in_order "
            "collectives may_be_more_swaps steps epochs_seen unchecked plan_checked has_state "
            "resume_s best tune_trial failed_rank speedscope sample_sheet page"
        )
        sections: dict[str, _Rule] = {
            "sweep": _as_is("name most_repeats looks unfinished") | {"label": self._label},
            "call_tree": _as_is("depth function line ms") | {"file": _short_path},
            "skipped_files": self._bad_places,
            "bad_files": self._bad_places,
            "layout": _as_is(
                "name bytes source_bytes build_s psnr_db folder whole_bytes whole_build_s"
            ),
            "sources": self._sources,
            "decoder_reason": words,
            "picked": words,
            "batch_size": lambda size: size if isinstance(size, int) else None,
            "batch_shapes": lambda shapes: self._renamed(shapes, "field"),
            "cache": _as_is("mode resident_share verified"),
            "baseline": _as_is("path samples_per_s ratio ratio_low ratio_high verdict slower"),
            "changes": changes,
            "told_apart_by": words,
            "simulation": _as_is("ranks steps idle_share"),
            "against": _as_is("backend steps greatest_pixel_gap contact_sheet"),
            "against_loader": _as_is("samples matched_by") | {"target": words, "fields": words},
            "watch": _as_is("main was_stopped trace report") | {"loaders": watched},
            "scan": _as_is("decoded bad exclude") | {"remarks": self._remarks},
            "tune": tune,
        }
        return plain | of_any_loader | sections

    # Settings

    def _hidden(self, value: object) -> str:
        if self._numbering is None:
            return "<hidden>"
        return f"<hidden-{self._numbering.setdefault(str(value), len(self._numbering) + 1)}>"

    def _if_small(self, value: Any) -> Any:
        """Return a value of the user's own if it is a small number or a switch, else hide it."""
        is_small = value is None or isinstance(value, bool) or _SMALL_NUMBER.fullmatch(str(value))
        return value if is_small else self._hidden(value)

    def _setting(self, key: str, value: Any) -> Any:
        """Return a value of the config. Only those of our own keys may be text."""
        if key == "data.command" and value is not None:
            return self._command(str(value))
        if isinstance(value, dict):
            if key.endswith(".args"):  # the arguments' names are code, but deeper keys may be data
                return {name: self._if_small(each) for name, each in value.items()}
            if not key or key in _own_keys():
                return {k: self._setting(f"{key}.{k}".lstrip("."), v) for k, v in value.items()}
        if key not in _own_keys():
            return self._if_small(value)
        if isinstance(value, list):
            return [self._setting(key, each) for each in value]
        return _URL.sub(self._url, value) if isinstance(value, str) else value

    def _url(self, url: re.Match[str]) -> str:
        """Return a URL without its user and its query, where credentials go."""
        scheme, user, place, query = url.groups()
        user = f"{self._hidden(user)}@" if user else ""
        return f"{scheme}{user}{place}{f'?{self._hidden(query)}' if query else ''}"

    def _override(self, override: str) -> str:
        name, equals, typed = override.partition("=")
        key, value = name.lstrip("+~"), typed.strip("'\"")
        if not equals or value in ("null", "true", "false") or key in _CONFIG_FLAGS:
            return override
        # A dictionary or an interpolation may hold the values of other keys.
        if key not in _own_keys() or key == "data.command" or "{" in value:
            return f"{name}={self._if_small(value)}"
        shared = self._setting(key, value)
        return override if shared == value else f"{name}={shared}"

    def _label(self, label: str) -> str:
        """Return a sweep job's label. It can't be split at spaces, which values may hold."""
        swept = [each for each in self._overrides if f" {each} " in f" {label} "]
        return " ".join(map(self._override, swept))

    def _command(self, command: str) -> str:
        """Return the program, the script, the names of long options, and small numbers."""
        try:
            words = shlex.split(command)
        except ValueError:
            return self._hidden(command)
        code, shared = program_and_script(words), []
        for number, word in enumerate(words):
            name, equals, value = word.partition("=")
            if number in code or word == "--":
                shared.append(word)
            elif _LONG_OPTION.fullmatch(name) and "--" not in words[:number]:
                shared.append(f"{name}={self._if_small(value)}" if equals else name)
            else:
                shared.append(self._if_small(word))
        return shlex.join(shared)

    # Text that may quote the data or the command

    def _words(self, text: str) -> str:
        whole, shared = self._commands
        if not (isinstance(whole, str) and whole):
            return own_words(text, self._setting_words)
        parts = (own_words(part, self._setting_words) for part in text.split(whole))
        return str(shared).join(parts)

    def _advice(self, text: str) -> str:
        """Return advice, which may name the user's code and quote ours, but quotes no data."""
        for path, short in self._short_files.items():
            text = text.replace(path, short)
        allowed = self._advice_words.union(filter(_is_composed, words_of(text)))
        return own_words(text, allowed, may_quote=True)

    def _code_to_paste(self, code: str) -> str | None:
        """Return the code whole or not at all, since code with a gap would not run."""
        return code if self._advice(code) == code else None

    def _message(self, text: str) -> str:
        shared = self._words(text)
        return f"{shared} (See the local {RESULT_FILE}.)" if OMITTED in shared else shared

    def _finding(self, finding: dict[str, Any]) -> Any:
        """Return a finding without the samples that it names. An id may be a small number."""
        message = finding["message"]
        positions = list(filter(_POSITION.fullmatch, finding["examples"]))
        if positions != finding["examples"]:
            examples = ", ".join(finding["examples"])
            message = message.replace(f"such as {examples}", f"such as {OMITTED}")
        rules = _as_is("kind severity accepted count ranks workers") | {"fix": self._words}
        return _apply(rules, finding) | {"message": self._message(message), "examples": positions}

    def _field(self, field: dict[str, Any]) -> Any:
        """Return a field without its labels. The range of tokens, ids or targets is content too."""
        rules = _as_is("shape samples not_finite_share") | {"name": self._words, "dtype": _size}
        if len(field["shape"]) > 2 and ("float" in field["dtype"] or field["dtype"] == "uint8"):
            rules |= _as_is("min max mean")
        return _apply(rules, field)

    def _bad_places(self, reasons: dict[str, str]) -> dict[str, str]:
        """Return why files or rows are bad, without their paths: a path holds a class's name."""
        shared = cache(self._words)
        return {f"file or row {n}": shared(why) for n, why in enumerate(reasons.values(), 1)}

    def _remarks(self, remarks: dict[str, Any]) -> dict[str, Any]:
        rules = _as_is("count") | {"what": self._words}
        shared = {kind: _apply(rules, each) | {"examples": []} for kind, each in remarks.items()}
        return self._renamed(shared, "remark")

    def _sources(self, sources: dict[str, Any]) -> dict[str, Any]:
        rules = _as_is("asked delivered")
        counts = {name: _apply(rules, n) for name, n in sources.items() if isinstance(n, dict)}
        return self._renamed(counts, "source")

    def _renamed(self, values: dict[str, Any], noun: str) -> dict[str, Any]:
        """Replace each name that is not one of our own words by its number."""
        return {
            name if own_words(name) == name else f"{noun} {number}": value
            for number, (name, value) in enumerate(values.items(), 1)
        }


def _code_names(result: Result) -> tuple[dict[str, str], list[str]]:
    """Return the short form of each file's path, and the shared names that advice may repeat."""
    details = result.details
    watched = details.watch.loaders if details.watch else []
    names = [rank.host for trial in result.trials for rank in trial.ranks]
    names += [loader.dataset for loader in watched]
    names += [stall.time for loader in watched for stall in loader.stalls]
    files = set()
    loaders: list[Details | WatchedLoader] = [details, *watched]
    for loader in loaders:
        places = [f"{line.file}:{line.line}" for line in loader.lines or []]
        places += [each.place or "" for each in loader.causes or []]
        for file in (place.rpartition(":")[0] for place in places if _PLACE.fullmatch(place)):
            files.add(file)
            names += [_short_path(file), PurePath(file).name]
        names += [line.function for line in loader.lines or []]
        names += [loader.straggler.host] if loader.straggler else []
        names += [each.name for each in loader.transforms or []]
    # The longest come first, since one path may be the end of another.
    return {file: _short_path(file) for file in sorted(files, key=len, reverse=True)}, names


def _short_path(file: str) -> str:
    """Return only the name of a file whose path would show where the project is kept."""
    path = PurePath(file)
    return path.name if path.is_absolute() or file.startswith(("..", "~")) else file


def _is_composed(word: str) -> bool:
    """Say whether this is a size, a list of our words, or a name of ours that ends in a number."""
    parts = re.sub(r"(?<=_)\d$", "", word).split(",")
    return all(_SIZE_WORD.fullmatch(part) or _is_ours(part, ()) for part in parts)


def _size(size: str) -> str:
    """Return a size with its dimensions and dtypes, but without any key of the sample."""
    return own_words(size, list(filter(_SIZE_WORD.fullmatch, words_of(size))))


@cache
def _own_keys() -> set[str]:
    """Return the keys that the shipped config files define, their sections and the groups."""
    conf, launchers = shipped_folder("conf"), shipped_folder("launchers")
    keys = {"launcher", "experiment", "hydra/launcher", "hydra.searchpath"}
    for path in [*conf.glob("*.yaml"), *conf.glob("*/*.yaml"), *launchers.glob("*.yaml")]:
        text = path.read_text("utf-8")
        is_global = path.parent == conf or "@package _global_" in text
        content = yaml.safe_load(text)
        content = content if is_global else {path.parent.name: content}
        keys |= _dotted_keys({key: value for key, value in content.items() if key != "hydra"})
    return keys


def _dotted_keys(section: dict[str, Any], prefix: str = "") -> set[str]:
    keys = {prefix + key for key in section}
    for key, value in section.items():
        if isinstance(value, dict):
            keys |= _dotted_keys(value, f"{prefix}{key}.")
    return keys


class _Wording(NamedTuple):
    phrases: dict[tuple[str, ...], set[tuple[str, ...]]]  # by their first words
    words: set[str]  # of the literals that are too short to be phrases


def own_words(message: str, allowed: Collection[str] = (), may_quote: bool = False) -> str:
    """Return the message with "…" for each part that is not our wording.

    A literal of three words or more is a *phrase*, and is kept wherever it occurs. The text between
    two phrases is kept only if it quotes nothing, and all its words are figures or short literals.
    `allowed` holds further words that may stay, as `words_of` splits them. With `may_quote`, such
    words stay even in quotes.
    """
    found = list(_WORD.finditer(message))
    words = tuple(match[0] for match in found)
    spans: list[list[int]] = []  # of phrases, with those that overlap joined
    for at in range(len(words)):
        candidates = _wording().phrases.get(words[at : at + _PHRASE_WORDS], ())
        if lengths := [len(each) for each in candidates if words[at : at + len(each)] == each]:
            start, end = found[at].start(), found[at + max(lengths) - 1].end()
            if spans and start < spans[-1][1]:
                spans[-1][1] = max(end, spans[-1][1])
            else:
                spans.append([start, end])
    parts, done = [], 0
    for start, end in spans:
        parts += [_between_phrases(message[done:start], allowed, may_quote), message[start:end]]
        done = end
    return "".join([*parts, _between_phrases(message[done:], allowed, may_quote)])


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


def _between_phrases(text: str, allowed: Collection[str], may_quote: bool) -> str:
    found = list(_WORD.finditer(text))
    is_quoting = not may_quote and _QUOTE.search(text)
    if not found or (not is_quoting and all(_is_ours(m[0], allowed) for m in found)):
        return text
    first, last = found[0], found[-1]
    if isinstance(kind := getattr(builtins, first[0], None), type) and issubclass(kind, Exception):
        return f"{text[: first.end()]}: {OMITTED}" if found[1:] else text  # its type is no secret
    return f"{text[: first.start()]}{OMITTED}{text[last.end() :]}"


def _is_ours(word: str, allowed: Collection[str]) -> bool:
    known = _wording().words
    is_literal = word in known or word.removesuffix("s") in known
    return is_literal or word in allowed or bool(_FIGURE.fullmatch(word))


@cache
def _wording() -> _Wording:
    """Collect the package's literals from its bytecode, which is quick and imports nothing."""
    wording = _Wording({}, set())
    for path in Path(__file__).parents[1].rglob("*.py"):
        for literal in _strings_in(SourceFileLoader(path.stem, str(path)).get_code(path.stem)):
            for part in _SENTENCE_END_OR_FIELD.split(literal):
                words = tuple(words_of(part))
                if len(words) < _PHRASE_WORDS:
                    wording.words.update(words)
                else:
                    for phrase in (words, (words[0].capitalize(), *words[1:])):  # as a sentence
                        wording.phrases.setdefault(phrase[:_PHRASE_WORDS], set()).add(phrase)
    return wording


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from _strings_in(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for each in constant:
            yield from _strings_in(each)
