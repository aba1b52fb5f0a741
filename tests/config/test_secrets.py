import pytest

from harness import HarnessError
from harness.config.secrets import REDACTED, redact, refuse_literal_secrets, secret_values
from tests.support.command import run

SECRET = "hunter2-0123456789"


@pytest.mark.parametrize(
    "config",
    [
        {"wandb": {"api_key": SECRET}},
        {"wandb": {"key": SECRET}},
        {"a": [{"AWS_SECRET_ACCESS_KEY": SECRET}]},
        {"credentials": {"user": SECRET}},
        {"password": 123456},
        {"hfToken": f"${{oc.env:HF_TOKEN,{SECRET}}}"},
        {"setup": [f"export HF_TOKEN='{SECRET}'"]},
        {"path": f"s3://me:{SECRET}@host/bucket"},
        [f"+data.token={SECRET}"],
        [f"+args={{size:1,password:{SECRET}}}"],
    ],
    ids=str,
)
def test_a_literal_secret_is_refused_and_not_repeated(config):
    with pytest.raises(HarnessError, match=r"\$\{oc.env:") as caught:
        refuse_literal_secrets(config)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "config",
    [
        {"token": "${oc.env:HF_TOKEN}", "password": None, "use_auth_token": True},
        {"tokenizer": "bert", "max_tokens": 5, "pad_token": "<pad>", "id_key": "id", "author": "x"},
        {"setup": ["export HF_TOKEN=$HF_TOKEN", "export API_KEY=$(cat key)"]},
        ["+api_key=${oc.env:KEY}", "+token='${oc.env:KEY}'", "data.path=/data/tokens"],
    ],
    ids=str,
)
def test_other_settings_are_left_alone(config):
    assert refuse_literal_secrets(config) is None


def test_a_secret_is_removed_wherever_it_was_copied():
    config = {"token": SECRET, "url": f"https://host/?t={SECRET}", "size": 3}
    expected = {"token": REDACTED, "url": f"https://host/?t={REDACTED}", "size": 3}
    assert redact(config, secret_values(config)) == expected


@pytest.mark.parametrize("mode", [[], ["--multirun"]], ids=["one run", "a sweep"])
@pytest.mark.parametrize("source", ["+wandb.api_key=" + SECRET, "experiment=leaky"])
def test_it_is_refused_before_hydra_saves_anything(tmp_path, mode, source):
    (tmp_path / "site/experiment").mkdir(parents=True)
    (tmp_path / "site/experiment/leaky.yaml").write_text(
        f"# @package _global_\nhydra: {{job: {{env_set: {{HF_TOKEN: {SECRET}}}}}}}"
    )
    command = run(tmp_path, "--config-dir=site", *mode, source, expect=2)
    assert "${oc.env:NAME}" in command.output
    assert SECRET not in command.output
    assert not command.folder.exists()
