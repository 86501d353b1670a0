"""The packed weights under --cache-dir: the same bits as without them, and never a stale or damaged copy."""

import logging
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from support.hosts import Answer, hosting
from support.models import edit_tensors, write_tiny_llama
from tokenmill.backends.cpu import loading, memory, weight_cache


@pytest.fixture
def source(tmp_path):
    (tmp_path / "model").mkdir()
    return write_tiny_llama(tmp_path / "model", vocab_size=500)


@pytest.fixture
def packings(monkeypatch):
    """Grows by one whenever a model's matrices are packed in this process."""
    calls, pack = [], loading._pack
    monkeypatch.setattr(loading, "_pack", lambda *arguments: calls.append(pack(*arguments)))
    return calls


def answer(source, cache_dir=None, **settings):
    """The prompt is shorter than a block, so the prefix cache has no part in it."""
    with hosting(source=str(source), cache_dir=cache_dir, **settings) as model:
        done = Answer(model, [5, 6, 7], max_tokens=6, ignore_eos=True, temperature=0).wait()
        return done.token_ids, done.logprobs


def copies(folder):
    return sorted(folder.glob("weights/*.packed"))


@pytest.mark.parametrize("settings", [{}, {"weights": "F16"}, {"weights": "Q3", "delta_ratio": 0.02}], ids=str)
def test_a_later_start_packs_nothing_and_gives_the_same_bits(source, tmp_path, packings, settings):
    expected = answer(source, **settings)
    assert [answer(source, tmp_path, **settings) for _ in range(2)] == [expected] * 2
    assert len(packings) == 2
    assert stat.S_IMODE((tmp_path / "weights").stat().st_mode) == 0o700


def test_each_data_type_and_each_shard_has_its_own_copy(source, tmp_path):
    variants = [{}, {"weights": "Q4"}, {"devices": "cpu:0&cpu:1"}]
    expected = [answer(source, **each) for each in variants]
    assert [answer(source, tmp_path, **each) for each in variants * 2] == expected * 2
    assert len(copies(tmp_path)) == 4


def test_changed_weights_replace_their_copy(source, tmp_path):
    before = answer(source, tmp_path)
    edit_tensors(source, lambda tensors: tensors.update({name: -x for name, x in tensors.items() if "o_proj" in name}))
    assert answer(source, tmp_path) == answer(source) != before
    assert len(copies(tmp_path)) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[: len(content) // 2],
        lambda content: content + b"\0",
        lambda content: bytes(len(content)),
        lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:],
    ],
    ids=["empty", "a byte short", "half", "longer", "zeros", "one bit"],
)
def test_a_damaged_copy_is_rebuilt(source, tmp_path, damage):
    expected = answer(source, tmp_path)
    (copy,) = copies(tmp_path)
    sound = copy.read_bytes()
    copy.unlink()  # The first model may still have it mapped.
    copy.write_bytes(damage(sound))
    assert answer(source, tmp_path) == expected
    assert copy.read_bytes() == sound


def test_the_checksum_is_skipped_only_for_an_untouched_copy_in_memory(tmp_path, monkeypatch):
    cache, checks = weight_cache.WeightCache(tmp_path, "model", b"salt"), []
    checksum = weight_cache.WeightCache._checksum
    monkeypatch.setattr(weight_cache.WeightCache, "_checksum", lambda *each: checks.append(1) or checksum(*each))

    def is_checked():
        checks.clear()
        weights, _ = cache.load(1 << 16, lambda empty: empty.fill(7) or b"", threads=1)
        assert (weights == 7).all()
        return bool(checks)

    assert [is_checked(), is_checked()] == [True, False]
    (copy,) = copies(tmp_path)
    with copy.open("r+b") as file:
        before = copy.stat()
        while copy.stat().st_ctime_ns == before.st_ctime_ns:  # The clock of some file systems is coarse.
            os.pwrite(file.fileno(), b"damage", 5000)
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [is_checked(), is_checked()] == [True, False]

    monkeypatch.setattr(psutil, "boot_time", lambda: 1.0)
    assert [is_checked(), is_checked()] == [True, False]
    monkeypatch.setattr(weight_cache, "is_resident", lambda _: False)
    assert is_checked()


def test_pages_that_were_never_touched_are_not_resident():
    pages = memory.reserve(8 << 20)
    pages[: 4 << 20] = 1
    assert memory.is_resident(pages[: 4 << 20])
    assert not memory.is_resident(pages)


def test_replicas_that_start_together_pack_once_and_map_one_file(source, tmp_path, packings):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: answer(source, tmp_path), range(3))
    assert others == [first] * 2
    assert len(packings) == 1
    with hosting(source=str(source), cache_dir=tmp_path):
        (mapped,) = [each for each in psutil.Process().memory_maps() if each.path == str(copies(tmp_path)[0])]
        assert mapped.rss > 0 == mapped.anonymous


def test_a_full_disk_costs_only_a_warning(source, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    with caplog.at_level(logging.WARNING):
        assert answer(source, tmp_path) == answer(source)
    assert "would fill the disk" in caplog.text
    assert not copies(tmp_path)


def test_unfinished_files_and_copies_unused_for_a_month_are_deleted(source, tmp_path):
    answer(source, tmp_path, weights="Q4")
    (unused,) = copies(tmp_path)
    for path in (unused, unused.with_suffix(".stamp")):
        os.utime(path, (0, 0))
    (unfinished := unused.with_suffix(".part")).touch()
    answer(source, tmp_path)
    assert not unused.exists()
    assert not unused.with_suffix(".stamp").exists()
    assert not unfinished.exists()
    assert len(copies(tmp_path)) == 1
