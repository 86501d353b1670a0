"""Real traffic goes into a server's history, out through `tokenmill trace`, and back in through the load tester."""

import io
import json
import math
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from support.load_tests import load_test
from support.server import run_tokenmill, running_server, wait_for
from support.telemetry import finished_request
from tokenmill.telemetry import database
from tokenmill.telemetry.documents import request_document
from tokenmill.telemetry.prefix_hashes import hash_prefixes, unpack_prefix_hashes
from tokenmill.telemetry.trace_export import export_trace

SHARED = list(range(100, 164))


def exported(history, **scope):
    everything = {"model_name": None, "since_unix": 0, "until_unix": math.inf}
    summary = export_trace(history, out := io.StringIO(), **everything | scope)
    return [json.loads(line) for line in out.getvalue().splitlines()], summary


def test_a_replay_of_the_history_has_its_lengths_and_its_cache_hits(tiny_model, tmp_path):
    prompts = [[*SHARED, *[7] * 20], [*SHARED, *[8] * 40], [9] * 50]
    with running_server(tiny_model, "--data-dir", tmp_path, "--threads", 1) as server:
        bodies = [{"prompt": ids, "max_tokens": 5 + n, "ignore_eos": True} for n, ids in enumerate(prompts)]
        usages = [server.post("/v1/completions", body).json()["usage"] for body in bodies]
        assert server.post("/v1/completions", {"prompt": [1] * 9999}).status_code == 400
        with closing(database.connect_to_read(tmp_path / "history.sqlite3")) as history:
            wait_for(lambda: len(exported(history)[0]) >= len(prompts), "the history")
        listed = server.get("/stats/requests")
        assert listed.json()["requests"]
        assert "prefix_hashes" not in listed.text + server.log()
        done = run_tokenmill("trace", "--data-dir", tmp_path)
        assert done.returncode == 0, done.stderr
        (path := tmp_path / "trace.jsonl").write_text(done.stdout)
        (level,) = load_test(server.url, trace=path, protocol="completions", max_in_flight=1).levels
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 64, 0]
    assert [(each.input_tokens, each.output_tokens, each.cached_tokens) for each in level.raw_requests] == [
        (usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"])
        for usage in usages
    ]
    for line in map(json.loads, done.stdout.splitlines()):
        assert all(type(value) is int for value in (*line.pop("hash_ids"), *line.values()))


def test_only_later_turns_are_marked_with_the_request_that_they_follow():
    first, other = [*SHARED, *[1] * 10], [*SHARED, *[2] * 60]
    second = [*first, *[3] * 70]
    prompts = [(first, 0), (other, 64), (first, 64), (second, 112), ([*second, *[4] * 50], 0), (second, 128)]
    records = [
        finished_request(
            start_unix=1000 + n, prefix_hashes=hash_prefixes(ids, "a"), cached_tokens=cached, output_tokens=40
        )
        for n, (ids, cached) in enumerate(prompts)
    ]
    with closing(database.connect(None)) as history:
        database.insert(history, {"requests": [database.request_row(request_document(it), it) for it in records]})
        lines, _ = exported(history)
    last_ids = [line["hash_ids"][-1] for line in lines]
    assert [line.get("follows") for line in lines] == [None, None, None, last_ids[0], last_ids[3], None]


def test_hashes_tell_nothing_across_owners_or_without_the_secret(monkeypatch):
    def hashes(ids, owner="a"):
        return set(unpack_prefix_hashes(hash_prefixes(ids, owner))[1])

    own = hashes(SHARED)
    assert len(own & hashes([*SHARED[:40], 1])) == 1
    assert not own & (hashes(SHARED, "b") | hashes([1, *SHARED[1:]]))
    assert hash_prefixes([-1], "a") is None
    monkeypatch.setattr("tokenmill.telemetry.prefix_hashes._SECRET", b"another process")
    assert not own & hashes(SHARED)


def test_refused_requests_are_traffic_and_embeddings_are_not():
    refused = {"outcome": "overload", "params": None, "prompt_tokens": 0, "output_tokens": 0}
    records = [
        finished_request(start_unix=1002, prefix_hashes=hash_prefixes(SHARED, "a"), **refused),
        finished_request(start_unix=1000.5, choices=2, prompt_tokens=20, output_tokens=12),
        finished_request(start_unix=1001, params=None, model_name="embedder"),
    ]
    with closing(database.connect(None)) as history:
        database.insert(history, {"requests": [database.request_row(request_document(it), it) for it in records]})
        lines, summary = exported(history)
        assert [len(exported(history, **scope)[0]) for scope in ({"since_unix": 1001}, {"model_name": "x"})] == [1, 0]
    assert [tuple(line.values())[:3] for line in lines] == [(0, 10, 6), (0, 10, 6), (1500, 64, 6)]
    assert (summary.unanswered, summary.without_prefixes, lines[0]["tokenmill_trace"]) == (1, 2, 1)


def test_a_released_history_is_exported_and_left_as_it_is(tmp_path):
    released = Path(__file__).parents[1] / "released" / "history-version-2.sqlite3"
    with closing(database.connect_to_read(copy := shutil.copyfile(released, tmp_path / "a"))) as history:
        lines, summary = exported(history)
    assert len(lines) == summary.without_prefixes > 0
    assert copy.read_bytes() == released.read_bytes()


@pytest.mark.parametrize(("content", "words"), [(None, "has no history"), (b"x" * 999, "not a database")])
def test_a_folder_without_a_history_is_named(tmp_path, content, words):
    if content:
        (tmp_path / "history.sqlite3").write_bytes(content)
    done = run_tokenmill("trace", "--data-dir", tmp_path)
    assert (done.returncode, done.stdout, words in done.stderr) == (1, "", True)
