"""The prefix cache on disk, through the engine and through a real server."""

import errno
import logging
import os
import shutil
import signal
import stat
import threading

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graphs import INSTRUCTION_SETS
from support.hosts import Answer, hosting
from support.models import edit_tensors, write_windowed_llama
from support.overlap import defer_steps
from support.server import running_server, wait_for
from tokenmill.cache.block_files import BlockFiles
from tokenmill.errors import SettingsError

PROMPT = np.random.default_rng(0).integers(3, 500, 330).tolist()
OTHER = PROMPT[::-1]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return write_windowed_llama(tmp_path_factory.mktemp("windowed"))


def ask(model, prompt=PROMPT):
    """Gives how many tokens were cached, and the answer's bits."""
    answer = Answer(model, prompt, max_tokens=8, ignore_eos=True, temperature=0).wait()
    return answer.progress.cached_tokens, (answer.token_ids, answer.logprobs)


def ask_anew(folder, prompt=PROMPT, **settings):
    with hosting(**settings, cache_dir=folder) as model:
        return ask(model, prompt)


def block_files(folder):
    return sorted(folder.rglob("*.block"))


@pytest.mark.parametrize(
    "settings",
    [{}, {"kv_cache": "Q8"}, {"devices": "reference"}, {"devices": "cpu:0&cpu:1;cpu:2&cpu:3"}],
    ids=["F16", "Q8", "reference", "workers"],
)
def test_a_prefix_survives_a_restart_with_the_same_bits(windowed, tmp_path, settings):
    with hosting(**windowed, **settings, cache_dir=tmp_path) as model:
        assert ask(model)[0] == 0
        from_memory = ask(model)
        assert model.snapshot().prefix_hits_by_tier == {"memory": 320, "disk": 0}
    with hosting(**windowed, **settings, cache_dir=tmp_path) as model:
        assert ask(model) == from_memory
        assert model.snapshot().prefix_hits_by_tier == {"memory": 0, "disk": 320}
        assert ask(model, [*PROMPT[:100], 7])[0] == 96


def test_a_prefix_survives_eviction_with_steps_in_flight(windowed, tmp_path, monkeypatch):
    defer_steps(monkeypatch, 2, carries_tokens=True)
    with hosting(**windowed, cache_dir=tmp_path, kv_cache_tokens=400) as model:
        _, cold = ask(model)
        ask(model, OTHER)
        wait_for(lambda: len(block_files(tmp_path)) == 2 * 2 * 21)
        assert ask(model) == (320, cold)
        assert model.snapshot().prefix_disk_hits_total > 250


def test_only_the_owner_can_read_it_and_other_files_are_left_alone(windowed, tmp_path):
    (tmp_path / "prefix-cache").mkdir(mode=0o755)
    (notes := tmp_path / "prefix-cache" / "notes.txt").write_bytes(bytes(10**6))
    ask_anew(tmp_path, **windowed, cache_dir_gib=0.0001)
    assert {stat.S_IMODE(file.stat().st_mode) for file in block_files(tmp_path)} == {0o600}
    assert stat.S_IMODE(notes.parent.stat().st_mode) == 0o700
    assert notes.stat().st_size == 10**6


def test_a_folder_that_cannot_be_made_is_refused_at_the_start(windowed, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=r"file.*--cache-dir"):
        ask_anew(tmp_path / "file", **windowed)


@pytest.mark.parametrize("damage", ["flipped", "cut", "grown", "swapped"])
def test_a_damaged_file_is_a_miss_and_is_written_again(windowed, tmp_path, damage):
    _, cold = ask_anew(tmp_path, **windowed)
    smallest = min(file.stat().st_size for file in block_files(tmp_path))
    full = [file for file in block_files(tmp_path) if file.stat().st_size == smallest]
    first, *_, tenth = sorted(full, key=lambda file: -file.stat().st_mtime_ns)[:10]
    content = tenth.read_bytes()
    flipped = content[:-5] + bytes([content[-5] ^ 1]) + content[-4:]
    damaged = {"flipped": flipped, "cut": content[:-1], "grown": content + b"0", "swapped": first.read_bytes()}
    tenth.write_bytes(damaged[damage])
    assert ask_anew(tmp_path, **windowed) == (9 * 16, cold)
    assert ask_anew(tmp_path, **windowed) == (320, cold)


@given(st.binary(max_size=200), st.integers(0, 163), st.booleans())
def test_no_other_content_passes_for_a_block(tmp_path_factory, junk, offset, keeps_tail):
    files, key, payload = (
        BlockFiles(folder := tmp_path_factory.mktemp("f"), 10**6),
        bytes(32),
        np.arange(100, dtype="B"),
    )
    files.write(key, [payload[:30], payload[30:]], 0)
    (file,) = block_files(folder)
    content = file.read_bytes()
    file.write_bytes(changed := content[:offset] + junk + (content[offset + len(junk) :] if keeps_tail else b""))
    found = files.read(key, 100)
    assert found is None if changed != content else found.tolist() == payload.tolist()


def test_other_weights_types_kernels_or_code_are_a_miss(windowed, tmp_path, monkeypatch):
    model = {**windowed, "source": shutil.copytree(windowed["source"], tmp_path / "model")}
    assert [ask_anew(tmp_path, **model)[0] for _ in range(2)] == [0, 320]
    for settings in ({"weights": "F16"}, {"kv_cache": "F32"}, {"weights": "Q8", "delta_ratio": 0.01}, {"spec": None}):
        assert ask_anew(tmp_path, **model | settings)[0] == 0
    with monkeypatch.context() as patch:
        patch.setenv("TOKENMILL_ISA", "portable")
        assert ask_anew(tmp_path, **model)[0] == (0 if len(INSTRUCTION_SETS) > 1 else 320)
    with monkeypatch.context() as patch:
        patch.setattr("tokenmill.runner.fingerprint._code_digest", lambda: b"another release")
        assert ask_anew(tmp_path, **model)[0] == 0

    before = (weights := model["source"] / "model.safetensors").stat()
    edit_tensors(model["source"], lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].fill(0.01))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask_anew(tmp_path, **model)[0] == 0


def test_two_servers_share_the_folder_and_its_limit(windowed, tmp_path):
    settings = {**windowed, "cache_dir": tmp_path, "cache_dir_gib": 0.0004}
    with hosting(**settings) as first, hosting(**settings) as second:
        _, cold = ask(first)
        wait_for(lambda: len(block_files(tmp_path)) == 2 * 21)
        assert ask(second) == (320, cold)
        for token in range(3, 9):
            ask((first, second)[token % 2], [token, *PROMPT])
    assert 0.0002 < sum(file.stat().st_size for file in block_files(tmp_path)) / 2**30 <= 0.0004
    assert ask_anew(tmp_path, [8, *PROMPT], **windowed)[0] == 320
    assert ask_anew(tmp_path, **windowed)[0] == 0


def test_a_full_disk_only_stops_the_writing(windowed, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _, cold = ask_anew(tmp_path, **windowed)
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr("tokenmill.cache.block_files.Path.replace", refuse)
    with caplog.at_level(logging.WARNING), hosting(**windowed, cache_dir=tmp_path) as model:
        ask(model, OTHER)
        assert ask(model) == (320, cold)
    assert [record.message.endswith("No space left on device.") for record in caplog.records] == [True]
    assert set(tmp_path.rglob("*")) == before


def test_a_stuck_disk_holds_up_only_the_request_that_waits_for_it_and_not_for_ever(windowed, tmp_path, monkeypatch):
    _, cold = ask_anew(tmp_path, **windowed)
    unstuck, threads = threading.Event(), set()

    def stuck(*_):
        threads.add(threading.current_thread().name)
        unstuck.wait()

    monkeypatch.setattr(BlockFiles, "read", stuck)
    monkeypatch.setattr(BlockFiles, "write", stuck)
    monkeypatch.setattr("tokenmill.cache.disk._PATIENCE_S", 1e6)
    with hosting(**windowed, cache_dir=tmp_path) as model:
        try:
            waiting = Answer(model, PROMPT, max_tokens=8, ignore_eos=True, temperature=0)
            assert ask(model, OTHER)[0] == 0
            assert waiting.progress.timeline.scheduled is None
            monkeypatch.setattr("tokenmill.cache.disk._PATIENCE_S", 0.0)
            assert (waiting.wait().token_ids, waiting.logprobs) == cold
        finally:
            unstuck.set()
    assert "tokenmill-engine" not in threads


def test_values_that_are_not_finite_stay_off_the_disk(tmp_path):
    model = write_windowed_llama(tmp_path / "model")
    edit_tensors(model["source"], lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"].fill(np.nan))
    with hosting(**model, weights="F32", cache_dir=tmp_path) as served:
        assert Answer(served, PROMPT).wait().finish_reason == "error"
    assert block_files(tmp_path) == []


def test_a_killed_server_finds_its_prefixes_again_and_says_so(windowed, tmp_path):
    arguments = windowed["source"], "--spec", windowed["spec"], "--cache-dir", tmp_path
    body = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 1}
    with running_server(*arguments) as server:
        cold = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()
        wait_for(lambda: len(block_files(tmp_path)) == 2 * 20)
        server.process.send_signal(signal.SIGKILL)
    with running_server(*arguments) as server:
        warm = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()
        assert (warm["choices"], warm["usage"]["prompt_tokens_details"]["cached_tokens"]) == (cold["choices"], 320)
        (state,) = httpx.get(f"{server.url}/stats").json()["models"]
        assert state["prefix_cache"]["hit_tokens"] == {"memory": 0, "disk": 320}
        assert state["prefix_cache"]["disk_bytes"] == sum(file.stat().st_size for file in block_files(tmp_path))
        lines = httpx.get(f"{server.url}/metrics").text.splitlines()
        assert any(line.startswith("tokenmill_prefix_cache_hits") and '"disk"} 320' in line for line in lines)
