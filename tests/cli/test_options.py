import dataclasses
import json
import re

import pytest
import typer
from typer.testing import CliRunner

from support.server import run_tokenmill
from tokenmill.cli.options import MODEL_FLAGS, SERVER_FLAGS, Flags, with_flags
from tokenmill.config.settings import ModelSettings, RetrievalSettings, ServerSettings, Settings
from tokenmill.errors import SettingsError
from tokenmill.types.strategy import Strategy


def parse(*arguments, env=None):
    app, received = typer.Typer(), []

    @app.command()
    @with_flags(MODEL_FLAGS, SERVER_FLAGS)
    def command(flags: Flags):
        received.append(flags)

    assert CliRunner().invoke(app, arguments, env=env, catch_exceptions=False).exit_code == 0
    return received[0]


def test_flags_beat_variables_which_beat_the_file():
    file = Settings(
        models=(ModelSettings(source="m", weights="F16", max_context=10, max_queue=7, allow_logits=True),),
        server=ServerSettings(port=1, worker_threads=9),
    )
    variables = {
        "TOKENMILL_WEIGHTS": "Q4",
        "TOKENMILL_MAX_CONTEXT": "20",
        "TOKENMILL_PORT": "2",
        "TOKENMILL_STUDY": "1",
    }
    assert parse("--weights", "Q8", "--port", "0", env=variables).over(file) == Settings(
        models=(
            ModelSettings(source="m", weights="Q8", max_context=20, max_queue=7, allow_logits=True, study_mode=True),
        ),
        server=ServerSettings(port=0, worker_threads=9),
    )


def test_the_devices_flag_beats_a_models_own():
    file = Settings(models=(ModelSettings(source="m", devices="0&1"),))
    assert parse().over(file) == file
    assert parse("--devices", "cpu").over(file) == Settings(models=(ModelSettings(source="m"),), devices="cpu")


def test_no_flags_give_the_defaults():
    assert parse().settings(["m"]) == Settings(models=(ModelSettings(source="m"),))


def test_every_setting_has_a_flag_unless_it_is_an_argument_or_only_for_ini_files():
    kinds = (ModelSettings, ServerSettings, RetrievalSettings, Settings)
    fields = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    flags = {flag.field for group in (MODEL_FLAGS | SERVER_FLAGS).values() for flag in group}
    ini_only = {
        "model_dir",
        "weight_overrides",
        "host_weight_overrides",
        "quant_threshold",
        "sampling",
    }
    assert fields - flags == {"models", "server", "retrieval", "source", "name", "keys", "aliases"} | ini_only


def test_model_flags_apply_to_every_model():
    models = parse("--strategy", '{"name": "min_p", "min_p": 0.1}').settings(["a", "b"]).models
    assert [model.strategy for model in models] == [Strategy("min_p", {"min_p": 0.1})] * 2


def test_a_name_comes_before_an_equals_sign_unless_the_whole_is_a_path(tmp_path):
    folder = tmp_path / "step=500"
    folder.mkdir()
    models = parse().settings(["org/model", "org/name=org/model", str(folder), f"name={folder}"]).models
    assert [(model.name, model.source) for model in models] == [
        (None, "org/model"),
        ("org/name", "org/model"),
        (None, str(folder)),
        ("name", str(folder)),
    ]


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--weights", "Q9"),
        ("--max-concurrent", "0"),
        ("--queue-timeout", "nan"),
        ("--port", "70000"),
        ("--api-key", ""),
        ("--strategy", "best"),
        ("--devices", "tpu"),
        ("--draft", ""),
        ("--host-kv-cache-percent", "101"),
        ("--device-memory-gib", "0"),
        ("--store", "mysql://localhost"),
        ("--replicas", "0"),
        ("--replicas", "8:1"),
        ("--replicas", "1:"),
        ("--routing", "random"),
        ("--tls-key", "key.pem"),
        ("--tensor-dump", "dump.txt"),
    ],
)
def test_a_bad_value_is_refused_under_its_flags_name(flag, value):
    with pytest.raises(SettingsError, match=f"^{flag}"):
        parse(flag, value).settings(["m"])


def test_every_key_on_the_command_line_counts_and_a_variable_is_one_key():
    variables = {"TOKENMILL_API_KEY": "unused", "TOKENMILL_ADMIN_KEY": "admin"}
    server = parse("--api-key", "old", "--api-key=new", env=variables).settings(["m"]).server
    assert (server.api_keys, server.admin_keys) == (("old", "new"), ("admin",))
    for passphrase in ("my secret words", " "):
        with pytest.raises(SettingsError, match="without spaces"):
            parse(env={"TOKENMILL_API_KEY": passphrase}).settings(["m"])


def test_another_repeated_flag_keeps_its_last_value_and_says_so():
    keys = ["--api-key", "old-secret", "--api-key", "new-secret"]
    done = run_tokenmill("serve", "owner/model", "--check", "--port", 1, "--port=2", "--study", "--study", *keys)
    assert done.stderr == "Warning: --port was given 2 times, and only its last value counts.\n"
    assert (json.loads(done.stdout)["server"]["port"], "secret" in done.stdout) == (2, False)


def test_the_manual_names_every_flag(pytestconfig):
    named = set(re.findall("`--([a-z-]+)", (pytestconfig.rootpath / "docs/reference/commands.md").read_text()))
    assert {flag.name for group in (MODEL_FLAGS | SERVER_FLAGS).values() for flag in group} <= named


@pytest.mark.parametrize(("typed", "offered"), [("tokenmill se", "serve"), ("tokenmill serve --tls-c", "--tls-cert")])
def test_bash_completes_commands_and_flags(typed, offered):
    shell = {"_TOKENMILL_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert run_tokenmill(env=shell).stdout.split() == [offered]
