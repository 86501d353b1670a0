"""Models, keys, origins and the certificate change while the server runs."""

import shutil
import signal
import ssl
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.file_server import SERVER_TABLE, file_server, table
from support.keys import bearer
from support.models import write_tiny_llama
from support.programs import require
from support.server import PATIENCE_S, running_server, wait_for
from tokenmill.config.keys import hash_of
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import ModelError
from tokenmill.llm.request import Request
from tokenmill.runner import hardware
from tokenmill.server.reload import Reloader

UNCHANGED = {"added": [], "changed": [], "removed": []}
ADMIN = bearer("root")
WITH_ADMIN = 'admin_key = "root"\n'


def key(name, **values):
    return table(f"keys.{name}", sha256=hash_of(name.encode()), **values)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("models") / "other", seed=1)


@pytest.fixture
def chat(tiny_model):
    return table("models.chat", source=tiny_model)


def test_a_running_request_finishes_on_the_model_it_started_with(tmp_path, chat, other_model, monkeypatch):
    with file_server(tmp_path, chat) as server, ThreadPoolExecutor(1) as background:
        before, old_runner = server.text("chat"), weakref.ref(server.host.models["chat"].batcher._runner)
        has_begun, may_go_on, prepare = threading.Event(), threading.Event(), Request.prepare

        def pause_the_first(*arguments):
            if not has_begun.is_set():
                has_begun.set()
                assert may_go_on.wait(PATIENCE_S)
            prepare(*arguments)

        monkeypatch.setattr(Request, "prepare", pause_the_first)
        running = background.submit(server.text, "chat")
        assert has_begun.wait(PATIENCE_S)
        reply = server.reload(table("models.chat", source=other_model))
        assert reply.json() == {"models": UNCHANGED | {"changed": ["chat"]}, "keys": UNCHANGED, "needs_restart": []}
        assert server.text("chat") != before
        assert old_runner()
        may_go_on.set()
        assert running.result() == before
        wait_for(lambda: old_runner() is None, "the old model to be freed")


def test_models_come_and_go_and_light_settings_change_without_a_load(tmp_path, chat, tiny_model, other_model):
    with file_server(tmp_path, chat) as server:
        greedy, batcher = server.text("chat"), server.host.models["chat"].batcher
        assert server.text("chat", temperature=None, seed=1) != greedy
        light = table("models.chat", source=tiny_model, aliases=["claude-*"], sampling={"temperature": 0})
        reply = server.reload(light, table("models.new", source=other_model))
        assert reply.json()["models"] == {"added": ["new"], "changed": ["chat"], "removed": []}
        assert server.host.models["chat"].batcher is batcher
        assert server.text("claude-sonnet[1m]", temperature=None, seed=1) == greedy != server.text("new")
        assert server.listed() == ["chat", "new"]

        assert server.reload(table("models.new", source=other_model)).json()["models"]["removed"] == ["chat"]
        assert (server.listed(), server.complete("claude-3").status_code) == (["new"], 404)


def test_a_bad_file_or_a_model_that_fails_changes_nothing(tmp_path, chat, other_model, monkeypatch):
    def fail(*_):
        raise ModelError("The weights are damaged.")

    with file_server(tmp_path, chat) as server:
        before = server.text("chat")
        monkeypatch.setattr(hardware, "warm_up", fail)
        for tables, code, words in (
            ([chat, "max_concurent = 2\n"], "invalid_settings", "Did you mean max_concurrent?"),
            (["[models.chat"], "invalid_settings", "not valid TOML"),
            ([table("models.chat", source=tmp_path / "nothing")], "model_load_failed", "models.chat: There is no file"),
            ([table("models.chat", source=other_model)], "model_load_failed", "models.chat: The weights are damaged"),
            ([table("models.chat", source=other_model, load="on_demand")], "model_load_failed", "are damaged"),
        ):
            reply = server.reload(*tables, "\n", key("sales"))
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, code)
            assert words in reply.json()["error"]["message"]
            assert server.text("chat") == before  # It takes no key, so the key has not been added either.


def test_keys_come_change_and_go_and_see_only_their_models(tmp_path, chat, tiny_model):
    models = chat + table("models.lazy", source=tiny_model, load="on_demand", aliases=["gpt"])
    with file_server(tmp_path, WITH_ADMIN, models, key("old")) as server:
        assert server.reload(WITH_ADMIN, models, headers=bearer("old")).status_code == 403
        reply = server.reload(WITH_ADMIN, models, key("sales", models=["chat"]), headers=ADMIN)
        assert reply.json()["keys"] == {"added": ["sales"], "changed": [], "removed": ["old"]}
        assert server.complete("chat", bearer("old")).status_code == 401
        assert server.complete("chat", bearer("sales")).status_code == 200

        for name in ("lazy", "gpt"):
            assert server.complete(name, bearer("sales")).json()["error"]["code"] == "model_not_allowed"
            assert server.post("/tokenize", {"model": name, "prompt": "a"}, headers=bearer("sales")).status_code == 403
            assert server.post("/api/show", {"model": name}, headers=bearer("sales")).status_code == 403
        assert "lazy" not in server.complete("nothing", bearer("sales")).text
        assert server.listed(headers=bearer("sales")) == server.loaded(headers=ADMIN) == ["chat"]

        server.reload(WITH_ADMIN, models, key("sales", models=["lazy"]), headers=ADMIN).raise_for_status()
        assert server.complete(None, bearer("sales")).json()["model"] == "lazy"


def test_a_setting_that_needs_a_restart_is_named_until_it_is_put_back(tmp_path, chat):
    with file_server(tmp_path, chat) as server:
        for _ in range(2):
            reply = server.reload('port = 1\nreranker = "a/b"\ncors_origins = ["https://app.example"]\n', chat)
            assert reply.json()["needs_restart"] == ["server.port", "server.reranker"]
        allowed = server.get("/health", headers={"Origin": "https://app.example"})
        assert allowed.headers["access-control-allow-origin"] == "https://app.example"
        assert server.reload(chat).json()["needs_restart"] == []


def test_a_gateway_refuses_every_change_to_its_models_by_name():
    def settings(**models):
        return Settings(models=tuple(ModelSettings(source="m", name=name, **each) for name, each in models.items()))

    reloader = Reloader(settings(a={}, b={}), lambda: settings(a={"weights": "Q4"}, c={}))
    assert "replicas run: models.a.weights, models.b, models.c." in reloader.start().exception().message


def test_sighup_takes_up_a_renewed_certificate_and_keeps_the_flags_on_top(tmp_path, chat):
    def issue(name):
        request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name} -nodes -out cert -keyout key"
        subprocess.run([require("openssl"), *request.split()], cwd=tmp_path, check=True, capture_output=True)
        return (tmp_path / "cert").read_text()

    def reload(outcome):
        count = server.log().count(outcome)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: server.log().count(outcome) > count, outcome)
        return ssl.get_server_certificate(("127.0.0.1", server.port))

    path, first = tmp_path / "tokenmill.toml", issue("first")
    path.write_text(f'{SERVER_TABLE}tls_cert = "cert"\ntls_key = "key"\n{chat}max_context = 64\n')
    with running_server(path, "--max-context", 128) as server:
        assert "context 128" in server.log()
        assert ssl.get_server_certificate(("127.0.0.1", server.port)) == first
        second = issue("second")
        assert reload("Reloaded the settings (the same models and keys)") == second
        shutil.copy(tmp_path / "key", tmp_path / "cert")
        assert reload("The reload changed nothing") == second
        assert "restart" not in server.log()
    assert server.process.returncode == 0
