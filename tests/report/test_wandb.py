"""Through W&B's real client, offline or against loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness.config.settings import WandbConfig
from harness.report.wandb import client, publish
from harness.report.wandb.client import with_agent_overrides
from harness.results.reading import read_result
from tests.support.command import ONE_EPOCH, run
from tests.support.results import FAILED_AUDIT, with_causes, write_result, write_watched

KEY = "0123456789abcdef" * 2 + "01234567"
SECRET = "hunter2-0123456789"


@pytest.fixture(autouse=True)
def _a_user_without_a_key(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)  # `wandb offline` writes to the working directory
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_DIR"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{dead.getsockname()[1]}")
        yield


def records_of(result):
    """An offline run's records, by type."""
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json"]
    lines = subprocess.check_output([*command, result["details"]["wandb"]["folder"]]).splitlines()
    records = {}
    for record in map(json.loads, lines):
        records.setdefault(record["type"], []).append(record.get(record["type"]))
    return records


@pytest.mark.slow
def test_a_sweep_with_one_failure_gives_three_runs_and_leaks_no_secret(tmp_path, h264):
    sweep = "--multirun", f"data.path={h264}", *ONE_EPOCH, "batch_size=4,0,8"
    secret = "+wandb.api_key=${oc.env:MY_VALUE}", "+note=sent-${wandb.api_key}"
    env = {"MY_VALUE": SECRET, "WANDB_RUN_ID": "a", "WANDB_SWEEP_ID": "b"}
    command = run(tmp_path, *sweep, *secret, env=env, expect=2)
    runs = [records_of(result) for result in command.results]
    headers = [records["run"][0] for records in runs]
    assert [records["exit"][0]["exit_code"] for records in runs] == [0, 2, 0]
    assert len({header["run_id"] for header in headers}) == 3
    assert {header["run_group"] for header in headers} == {f"{tmp_path.name}/out"}
    assert headers[0]["display_name"] == "bdd_video/chunked/torch_loader batch_size=4"
    assert [header["config"]["update"]["batch_size"] for header in headers] == [4, 0, 8]

    good, bad = ({k: v for s in r["summary"] for k, v in s["update"].items()} for r in runs[:2])
    result = command.results[0]
    assert good["samples_per_s"] == result["metrics"]["samples_per_s"]["mean"]
    assert (good["audit/verdict"], good["ranks.nrows"]) == ("pass", 1)
    assert (bad["status"], bad["error"]) == ("failed", command.results[1]["error"])
    history = [row["item"] for row in runs[0]["history"] if publish.TIME_AXIS in row["item"]]
    timeline = result["trials"][0]["timeline"]
    assert [row["timeline/samples_per_s"] for row in history] == timeline["samples_per_s"]
    assert [row["timeline/wait_ms"] for row in history] == timeline["wait_ms"]
    assert runs[0]["artifact"][-1]["manifest"]["contents"][0]["path"] == "result.json"

    (ranking_folder,) = command.folder.glob("wandb/offline-run-*")
    ranking = records_of({"details": {"wandb": {"folder": ranking_folder}}})
    assert ranking["run"][0]["run_group"] == headers[0]["run_group"]
    (table_file,) = ranking_folder.glob("files/media/table/ranking*.json")
    table = json.loads(table_file.read_text())
    verdicts = [row[table["columns"].index("verdict")] for row in table["data"]]
    assert verdicts == ["best", "undecided", None]

    for job in command.results:
        assert Path(job["details"]["wandb"]["folder"]).is_relative_to(command.folder)
        assert f"wandb sync {job['details']['wandb']['folder']}" in command.output
    assert (command.folder / "report.html").exists()
    assert result["config"]["note"] == "sent-<redacted>"
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.slow
def test_a_dead_server_costs_a_warning_and_the_run_is_kept_offline(tmp_path, h264):
    command = run(tmp_path, f"data.path={h264}", *ONE_EPOCH, env={"WANDB_API_KEY": KEY})
    assert (command.result["status"], command.result["details"]["wandb"]["mode"]) == (
        "ok",
        "offline",
    )
    assert "can't be reached" in command.result["warnings"][-1]
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


@pytest.mark.slow
def test_variables_of_the_users_own_run_are_not_inherited(tmp_path, monkeypatch):
    for name in ("WANDB_RESUME_FROM", "WANDB_FORK_FROM"):
        monkeypatch.setenv(name, "theirrun?_step=5")
    for name in ("WANDB_RUN_ID", "WANDB_NOTES", "WANDB_RUN_GROUP"):
        monkeypatch.setenv(name, "theirrun")
    monkeypatch.setenv("WANDB_ENTITY", "their-team")
    write_result(tmp_path, details__sweep=None)
    notes = publish.publish_result(WandbConfig("offline", "project", None, None), tmp_path)
    assert notes.warnings == []
    (log,) = Path(notes.details["wandb"].folder).glob("*.wandb")
    assert b"their-team" in log.read_bytes()
    assert b"theirrun" not in log.read_bytes()


@pytest.mark.slow
def test_causes_lines_and_findings_are_tables_of_shareable_text(tmp_path):
    changes = with_causes(folder=f"/home/{SECRET}", code=f"key = '{SECRET}'") | FAILED_AUDIT
    changes["details__causes"][2]["message"] = f"Unblur {SECRET}"
    write_result(tmp_path, **changes)
    notes = publish.publish_result(WandbConfig("offline", "project", None, None), tmp_path)
    tables = {}
    for path in Path(notes.details["wandb"].folder).glob("files/media/table/*.json"):
        assert SECRET not in path.read_text()
        table = json.loads(path.read_text())
        tables[path.name.partition("_")[0]] = dict(
            zip(table["columns"], table["data"][0], strict=True)
        )
    line = {"loader": None, "file": "pictures.py", "line": 31, "function": "__getitem__", "ms": 60}
    assert tables["lines"] == line
    assert (tables["causes"]["gain"], tables["causes"]["place"]) == (2.5, "pictures.py:31")
    assert tables["transforms"]["size_out"] == "12000×3000"
    assert tables["findings"]["message"] == "96 deliveries repeated a sample."


def test_the_tables_of_a_watch_have_each_loader_once(tmp_path):
    result = read_result(write_watched(tmp_path, "train.py", 0.5))
    main = result.details.watch.loaders[0]
    result.details.lines = main.lines = with_causes()["details__lines"]
    result.details.watch.loaders = [main, main.model_copy(update={"number": 7})]
    assert [row["loader"] for row in publish.tables(result)["lines"]] == [0, 0, 0, 7, 7, 7]


def test_a_client_that_hangs_is_ended(tmp_path, monkeypatch):
    write_result(tmp_path)
    monkeypatch.setattr(client, "_DEADLINE_S", 0.05)
    notes = publish.publish_result(WandbConfig("offline", "project", None, None), tmp_path)
    assert notes.details["wandb"].mode == "failed"
    assert "did not finish" in notes.warnings[0]


@pytest.fixture
def listening(monkeypatch):
    """Point W&B at a port that accepts connections, and return its host and port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{host}")
        yield host


def save_key(host):
    """Save a key as `wandb login` does. Older clients leave out the port."""
    names = {host, host.partition(":")[0]}
    entries = (f"machine {name}\n  login user\n  password {KEY}\n" for name in names)
    Path(os.environ["NETRC"]).write_text("".join(entries))


@pytest.mark.slow
def test_a_key_is_found_in_netrc_for_the_right_host_only(listening):
    save_key("example.invalid")
    assert client.choose_mode("auto") == ("offline", None)
    save_key(listening)
    assert client.choose_mode("auto") == ("online", None)


@pytest.mark.slow
def test_a_key_is_found_for_the_clients_default_host(monkeypatch):
    import wandb

    # Only the settings are asked for. Any request would end at the dead port.
    monkeypatch.setenv("https_proxy", os.environ["WANDB_BASE_URL"])
    monkeypatch.delenv("WANDB_BASE_URL")
    default = wandb.Settings().base_url
    save_key(default.partition("//")[2])
    assert client.client_settings() == ("online", default, True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandbs_own_command_stops_uploads_unless_our_key_says_online(tmp_path, listening, mode):
    subprocess.run([sys.executable, "-m", "wandb", mode], check=True, timeout=60)
    save_key(listening)
    assert client.choose_mode("auto") == (mode, None)
    assert client.choose_mode("online") == ("online", None)


@pytest.mark.parametrize(
    ("variable", "key", "expected"),
    [
        ("dryrun", "auto", "offline"),
        ("offline", "auto", "offline"),
        ("disabled", "auto", "disabled"),
        ("online", "offline", "offline"),
        ("online", "disabled", "disabled"),
        pytest.param("online", "auto", "online", marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("listening")
def test_the_mode_from_the_environment_and_our_key(monkeypatch, variable, key, expected):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_MODE", variable)
    assert client.choose_mode(key) == (expected, None)


@pytest.mark.slow
def test_a_mistyped_mode_uploads_nothing(listening, monkeypatch):
    save_key(listening)
    monkeypatch.setenv("WANDB_MODE", "ofline")
    mode, obstacle = client.choose_mode("auto")
    assert mode == "offline"
    assert "settings can't be read" in obstacle


def test_only_an_agents_parameters_become_overrides(monkeypatch):
    arguments = ["--backend.workers=2", "--data.limit=None", "--cfg=job", "--config-dir=a", "b=1"]
    assert with_agent_overrides(arguments) == arguments
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    expected = ["backend.workers=2", "data.limit=null", *arguments[2:]]
    assert with_agent_overrides(arguments) == expected


@pytest.mark.slow
def test_under_an_agent_the_result_is_the_agents_run(tmp_path, h264):
    (tmp_path / "point.yaml").write_text("wandb_version: 1\nseed:\n  value: 7\n")
    env = {
        "WANDB_SWEEP_ID": "sweep1",
        "WANDB_RUN_ID": "point1",
        "WANDB_PROJECT": "tuning",
        "WANDB_SWEEP_PARAM_PATH": str(tmp_path / "point.yaml"),
    }
    result = run(tmp_path, f"data.path={h264}", *ONE_EPOCH, "--seed=7", env=env).result
    header = records_of(result)["run"][0]
    assert result["config"]["seed"] == 7
    assert [header[key] for key in ("run_id", "sweep_id", "project")] == [
        "point1",
        "sweep1",
        "tuning",
    ]


def test_the_workspace_names_only_metrics_that_we_log(tmp_path):
    from harness.report.wandb.workspace import comparison_workspace

    changes = with_causes() | FAILED_AUDIT
    result = read_result(write_result(tmp_path, metrics__utilization=0.9, **changes))
    logged = {*publish.summary(result), *publish.history(result)[0], *publish.tables(result)}
    logged.add(publish.RANKING_TABLE)
    workspace = comparison_workspace("team", "project")
    settings = workspace.runset_settings
    named = [column[8:] for column in settings.pinned_columns if column.startswith("summary:")]
    named += [order.item for order in settings.order]
    for panel in (panel for section in workspace.sections for panel in section.panels):
        fields = [getattr(panel, key, None) for key in ("metrics", "x", "y", "table_name")]
        assert any(fields)
        named += [
            m for item in fields if item for m in (item if isinstance(item, list) else [item])
        ]
    assert {getattr(metric, "name", metric) for metric in named} <= logged


def test_one_command_saves_the_workspace(tmp_path):
    saved = []

    class StandIn(BaseHTTPRequestHandler):
        """No W&B server can be installed. This one answers just enough."""

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            data = {"viewer": {"id": "1", "entity": "team", "username": "user"}}
            if "upsertView" in request["query"]:
                saved.append(request["variables"])
                data = {"upsertView": {"view": {"id": "1", "name": saved[0]["name"]}}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

    assert "no key is configured" in run(tmp_path, "task=workspace", expect=2).output
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as stand_in:
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        env = {"WANDB_API_KEY": KEY, "WANDB_BASE_URL": f"http://127.0.0.1:{stand_in.server_port}"}
        output = run(tmp_path, "task=workspace", "wandb.entity=team", env=env).output
        stand_in.shutdown()
    assert (saved[0]["entityName"], saved[0]["projectName"]) == ("team", "loader-harness")
    assert "audit/missing" in saved[0]["spec"]
    assert "/team/loader-harness" in output
