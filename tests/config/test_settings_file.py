"""`tokenmill.toml` fills the same settings as the flags, and every mistake in it is named."""

import json
import random
import re
from pathlib import Path

import pytest

from support.file_server import table
from support.server import run_tokenmill
from tokenmill.cli.options import MODEL_FLAGS, SERVER_FLAGS, Flags
from tokenmill.config.keys import KeySettings, hash_of
from tokenmill.config.settings import ModelSettings
from tokenmill.config.settings_file import MAX_FILE_BYTES, read_settings_file
from tokenmill.errors import SettingsError

EXAMPLE = Path(__file__).parents[2] / "deploy" / "tokenmill.toml"
CHAT = '[models.chat]\nsource = "owner/name"\n'
SHA256 = hash_of(b"secret")
FLAGS = [flag for group in (MODEL_FLAGS | SERVER_FLAGS).values() for flag in group]
TEXTS = {
    "weights": "Q4", "kv_cache": "F32", "host_weights": "Q4", "host_kv_cache": "F32", "strategy": "greedy",
    "devices": "cpu", "load": "on_demand", "store": "postgresql://a/b", "replicas": "1:2", "routing": "balanced",
    "log_format": "json", "cors_origins": "https://app.example",
}  # fmt: skip


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "t.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_settings_file(tmp_path / "t.toml")

    return read


def test_every_flag_means_the_same_in_the_file(read, tmp_path):
    def sample(flag):
        text = TEXTS.get(flag.field, flag.field)
        value = {str: text, int: 17, float: 0.03, bool: True, Path: tmp_path}[flag.type]
        return (value,) if flag.repeatable else value

    expected = Flags({flag.field: sample(flag) for flag in FLAGS}).settings(["chat=owner/name"])
    assert read(table("server", **{flag.name: sample(flag) for flag in FLAGS}) + CHAT) == expected
    assert read(table("server", **{flag.field: sample(flag) for flag in FLAGS}) + CHAT) == expected


def test_a_flag_beats_a_models_table_which_beats_the_servers(read):
    settings = read(f"[server]\nmax_concurrent = 2\nmax_queue = 3\n{CHAT}max_concurrent = 4\nmax_context = 5\n")
    (model,) = Flags({"max_context": 6}).over(settings).models
    assert model == ModelSettings(source="owner/name", name="chat", max_queue=3, max_concurrent=4, max_context=6)


def test_paths_start_in_the_files_folder(read, tmp_path):
    (tmp_path / "owner" / "name").mkdir(parents=True)
    settings = read(f'[server]\ndata_dir = "data"\n{CHAT}')
    assert (settings.server.data_dir, settings.models[0].source) == (tmp_path / "data", str(tmp_path / "owner/name"))


def test_the_example_is_right_with_all_that_it_comments_out(read, tmp_path):
    assert [model.load for model in read_settings_file(EXAMPLE).models] == ["at_start", "on_demand"]
    text = re.sub(r"(?m)^# (\w+ = |\[keys)", r"\1", EXAMPLE.read_text()).replace('"..."', f'"{SHA256}"')
    (key,) = read(re.sub(r"/etc/tokenmill/\w+.pem", "t.toml", text)).server.keys
    limits = {"requests_per_minute": 60, "tokens_per_minute": 100_000}
    assert key == KeySettings(name="sales", sha256=SHA256, models=("chat",), priority="batch", group="sales", **limits)


def test_check_reports_every_mistake_at_once_and_no_secret(tmp_path):
    (tmp_path / "t.toml").write_text(f"""
        [sever]
        [server]
        prot = 1
        port = "80"
        api_key = 12345
        cors_origins = ["https://app.example/"]
        {CHAT}
        load = "lazy"
        host = "::"
        max_concurrent = true
        sampling = {{ temprature = 1, top_p = 7 }}
        aliases = ["gone"]
        [models.gone]
        source = "./gone"
        [models.qwen2.5]
        source = "a/b"
        [models.empty]
        [keys.sales]
        sha256 = "hunter2"
        models = ["chta"]
        priority = "low"
    """)
    result = run_tokenmill("serve", tmp_path / "t.toml", "--check")
    assert result.returncode != 0
    for expected in (
        "sever: there is no such table. Did you mean server?",
        "server.prot: there is no such setting here. Did you mean port?",
        "server.port: must be a whole number, not '80'.",
        "server.api_key: must be a list of texts in quotes.",
        "server.cors_origins: takes * or origins",
        "models.chat.load: must be one of at_start, on_demand, not 'lazy'.",
        "models.chat.host: there is no such setting here. It belongs in [server].",
        "models.chat.max_concurrent: must be a whole number",
        "models.chat.sampling: there is no parameter temprature. Did you mean temperature?",
        "models.chat.sampling: top_p",
        "models.chat.aliases: 'gone' already stands for the model gone.",
        "models.gone: There is no file or folder",
        'models.qwen2.5: a name with a dot needs quotes, as in [models."qwen2.5"].',
        "models.empty: source is missing.",
        "keys.sales.sha256: must be 64 hex digits.",
        "keys.sales.models: there is no model 'chta'. Did you mean chat?",
        "keys.sales.priority: must be interactive or batch",
    ):
        assert expected in result.stderr
    assert not re.search("hunter2|12345", result.stderr.replace(str(tmp_path), ""))


def test_check_prints_the_resolved_settings(tmp_path):
    (tmp_path / "t.toml").write_text("[server]\nport = 1\n" + CHAT + table("keys.sales", sha256=SHA256))
    result = run_tokenmill("serve", tmp_path / "t.toml", "--check", env={"TOKENMILL_CORS_ORIGINS": "a://b, a://c"})
    server = json.loads(result.stdout)["server"]
    assert (server["port"], server["cors_origins"], server["keys"][0]["name"]) == (1, ["a://b", "a://c"], "sales")
    assert SHA256 not in result.stdout


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "models: there is none"),
        (b"\n# caf\xe9", "line 2 is not in UTF-8"),
        (b"a = " + b"[" * 5000, "nests its values too deeply"),
        (b"#" * (MAX_FILE_BYTES + 1), "larger than 4 MiB"),
        (b'[[models]]\nsource = "a/b"', r"under the heading \[models.NAME\]"),
    ],
    ids=["empty", "latin-1", "deep", "large", "array"],
)
def test_an_unusable_file_is_refused_with_the_cause(read, content, words):
    with pytest.raises(SettingsError, match=words):
        read(content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(read, encoding):
    assert read(CHAT.replace("\n", "\r\n").encode(encoding)) == read(CHAT)


def test_any_value_of_any_key_is_taken_or_refused_with_a_message(read):
    names = [*(flag.field for flag in FLAGS), *ModelSettings.__annotations__, *KeySettings.__annotations__]
    values = ['""', '"\\u0000"', '"~nobody/x"', f'"{"x" * 5000}"', "-1", "9" * 400, "nan", "inf", "true", "1979-05-27"]
    values += ["[]", "[1]", '[""]', "[[]]", "{}", "{ name = [] }", '{ temperature = "a" }', "{ top_k = 1.5 }"]
    values += ["{ query = 1 }", '{ name = "top_p", top_p = {} }', f"{{ temperature = {'9' * 400} }}"]
    shuffle = random.Random(0).shuffle
    for value in values:
        shuffle(names)
        lines = "".join(f"{name} = {value}\n" for name in dict.fromkeys(names))
        with pytest.raises(SettingsError, match=r"t\.toml: "):
            read(f"[server]\n{lines}[models.a]\n{lines}[keys.a]\n{lines}")
