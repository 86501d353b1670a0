import gzip
import json
import math
import sqlite3
import tracemalloc
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.load_tests import write_trace
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.replay import Replay
from tokenmill.bench.workload.synthetic import ORDINARY_IDS, Ruler
from tokenmill.bench.workload.trace import Trace
from tokenmill.errors import SettingsError

EXPECTED = [(0.0, 1200, 7), (1.5, 30, 9), (62.0, 500, 1)]
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
PLAIN = "time_s,input_tokens,output_tokens\n"


def rows(header, times, template="{},{},{}"):
    return header + "\n".join(template.format(time, *row[1:]) for time, row in zip(times, EXPECTED, strict=True))


def lines(times, name="timestamp", more=""):
    return rows(
        "", map(json.dumps, times), '{{"' + name + '": {}, "input_length": {}, "output_length": {}' + more + "}}"
    )


LAYOUTS = {
    "mooncake": lines([1000, 2500, 63000]),
    "azure-2023": rows(
        AZURE, [f"2030-01-31 23:{time}" for time in ("58:57.5000000", "58:59.0000000", "59:59.5000000")]
    ),
    "azure-2024": rows(
        AZURE, ["2030-01-31 00:00:00+00:00", "2030-01-31 01:00:01.500000+01:00", "2030-01-31T00:01:02Z"]
    ),
    "burstgpt": rows(BURSTGPT, [5, 6.5, 67], "{},ChatGPT,{},{},0,API log"),
    "burstgpt-sessions": rows(
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n",
        [9000.0, 9001.5, 9062.0],
        "{},,43,GPT-4,{},{},0,API log",
    ),
    "qwen": lines([0.25, 1.75, 62.25], more=', "chat_id": 1'),
    "unit-in-name": lines([0, 1_500_000, 62_000_000], "timestamp_us"),
    "unit-in-value": rows(AZURE, ["0", "1500ms", "62 s"]),
    "unix-seconds": lines([1_900_000_000, 1_900_000_001.5, 1_900_000_062]),
    "unix-milliseconds": rows(BURSTGPT, [1_900_000_000_000, 1_900_000_001_500, 1_900_000_062_000], "{},m,{},{}"),
    "spreadsheet": "sep=;\nTraffic;;\n\nTime (s); Input Tokens ;Output tokens\n0;1 200;7\n;;\n1,5;30,0;9\n62;500;1;\n",
    "joined": PLAIN + "0,1200,7\n\ufeff" + PLAIN + "# the second day\n1.5,30,9\n62,500,1",
    "quoted": PLAIN.replace("\n", ",note\n") + '0,1.2E+03,7,"one,\n2,3,4"\n"1.5",30,9,5" nail\n62,500,1,',
    "unsorted": PLAIN + "62,500,1\n0,1200,7\n1.5,30,9",
}


def read(path, content, *, unit=None, block_tokens=None, needs_times=True):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Trace(path, unit=unit, block_tokens=block_tokens, needs_times=needs_times)


def values(trace):
    return [(request.time_s, request.input_tokens, request.output_tokens) for request in trace.requests()]


def replay(path, max_context=None, **given):
    settings = BenchSettings(url="", trace=path, **given)
    return Replay(read(path, None, needs_times=settings.replays), settings, Ruler(ORDINARY_IDS, 1), max_context, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_requests(tmp_path, layout):
    trace = read(tmp_path / "a", LAYOUTS[layout])
    assert values(trace) == EXPECTED
    assert trace.sha256 == read(tmp_path / "b", LAYOUTS["mooncake"]).sha256


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_encodings_line_ends_and_gzip(tmp_path, encoding, pack):
    text = LAYOUTS["burstgpt"].replace("ChatGPT", "Modèle").replace("\n", "\r\n")
    assert values(read(tmp_path / "a", pack(text.encode(encoding)))) == EXPECTED


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no requests"),
        (AZURE, "no requests"),
        ("0,10,5\n", "no header.*line 1"),
        (lines([0, None, 9]), "no time at line 2.*--rate or --users"),
        (PLAIN + "1,2,3\n\n,2,3", "no time at line 4"),
        (lines([0, 1.5, 62]), "time 1.5 at line 2.*--trace-unit"),
        (rows(AZURE, [0, 1, 2]), "time 1 at line 3.*--trace-unit"),
        (
            rows(AZURE, ["2030-01-31 10:00:00", "2030-01-31 10:00:01Z", 0]),
            "line 2, but a date with a time zone at line 3",
        ),
        (lines([1_900_000_000, 1_900_000_001_500, 1_900_000_062]), "line 1 and line 2.*one unit"),
        (rows(AZURE, ["01/02/2030 10:00", 0, 0]), "'01/02/2030 10:00' at line 2"),
        (PLAIN.replace(",", ";") + "1,500;2;3", "'1,500' at line 2"),
        (PLAIN + "#N/A,2,3\n1,2,3", "'#N/A' at line 2"),
        (PLAIN + "nan,2,3", "'nan' at line 2"),
        (PLAIN + "1,-2,3", "input length '-2' at line 2"),
        (PLAIN + "1,1.000,3", "input length '1.000' at line 2"),
        (PLAIN + "1,2,3000000", "output length '3000000' at line 2"),
        (PLAIN + "1,2", "no output length at line 2"),
        (PLAIN + "1,1,200,3", "more cells at line 2"),
        (PLAIN + '1,"2,3\n2,3,4', "quote at line 2"),
        (lines([0, 1, 2])[:-9], "not one JSON object at line 3"),
        ('{"a": ' + "[" * 100_000, "line 1"),
        ('{"prompt": "Hi"}', "line 1, which has 'prompt'.*--prompts"),
        (lines([0, 1, 2], more=', "hash_ids": [[1]]'), "hash_ids at line 1"),
        (lines([0, 1, 2], more=', "hash_ids": [1, 2, 3]'), "3 hash ids for 30 tokens at line 2.*--trace-block-tokens"),
        (lines([0, 1, 2], more=', "tokenmill_trace": 2'), "Upgrade"),
        (PLAIN + "1" * (5 << 20), "characters at line 2"),
        (gzip.compress(LAYOUTS["mooncake"].encode())[:-12], "ended before"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_wrong_or_ambiguous_is_named_with_its_line(tmp_path, content, words):
    with pytest.raises(SettingsError, match=f"a.trace.*{words}"):
        read(tmp_path / "a.trace", content)


def test_flags_settle_what_the_file_leaves_open(tmp_path):
    assert values(read(tmp_path / "a", lines([0, 1.5, 62]), unit="s")) == EXPECTED
    untimed = read(tmp_path / "a", lines([9, None, 0], more=', "hash_ids": [1, 2]'), block_tokens=8, needs_times=False)
    assert (values(untimed), untimed.block_tokens) == ([(0, *row[1:]) for row in EXPECTED], 8)


def test_failed_requests_are_counted_aloud(tmp_path):
    trace = read(tmp_path / "a", BURSTGPT + "1,m,0,0,0,API log\n2,m,9,0,9,API log")
    assert values(trace) == [(0, 9, 1)]
    assert ["1 line" in notice.message for notice in trace.warnings] == [True, True]


@pytest.mark.parametrize("rounded", [math.ceil, math.floor])
@pytest.mark.parametrize("block_tokens", [16, 512])
def test_the_block_size_follows_from_the_lengths(tmp_path, block_tokens, rounded):
    requests = [(0, length, 1, list(range(rounded(length / block_tokens)))) for length in (700, 2049, 9000)]
    assert read(write_trace(tmp_path / "a", *requests), None).block_tokens == block_tokens


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=4), st.integers(0, 7)), max_size=6))
def test_prompts_share_as_many_blocks_as_their_ids_do(tmp_path_factory, shapes):
    requests = [(0, 16 * len(ids) - short, 1, ids) for ids, short in [([0, 0, 0], 0), *shapes]]
    source = replay(write_trace(tmp_path_factory.getbasetemp() / "shared.jsonl", *requests))
    # The server's own first token comes before the ids.
    prompts, again = ([[None, *planned.build().content.ids] for _, planned in source.one_pass()] for _ in range(2))
    assert [len(prompt) for prompt in prompts] == [request[1] for request in requests]
    assert prompts[0][:16] != again[0][:16]
    for prompt, (_, length, _, ids) in zip(prompts, requests, strict=True):
        blocks = next((n for n, each in enumerate(ids[:3]) if each), min(3, len(ids)))
        shared = min(16 * blocks, length)
        assert prompt[:shared] == prompts[0][:shared]
        assert shared in (length, 48) or prompt[shared : shared + 8] != prompts[0][shared : shared + 8]


@pytest.mark.parametrize(
    ("too_long", "lengths"), [("cut", [(10, 5), (90, 10), (80, 20)]), ("skip", [(10, 5), (90, 10)])]
)
def test_lengths_past_the_context(tmp_path, too_long, lengths):
    path = write_trace(tmp_path / "a", (0, 10, 5), (1, 90, 50), (2, 100, 20))
    with pytest.raises(SettingsError, match=r"context of 100 tokens, the first at line 3 with 100. Add --too-long"):
        replay(path, 100)
    assert replay(path, 100, requests=2).level_requests == 2  # No level reaches the long one.
    assert replay(path, 100, duration_s=0.0015).level_requests == 2
    source = replay(path, 100, too_long=too_long)
    prompts = [planned.build() for _, planned in source.one_pass()]
    assert [(len(prompt.content.ids) + 1, prompt.output_tokens) for prompt in prompts] == lengths
    assert ["line 3" in source.warnings[0].message, "line 2" in source.warnings[1].message] == [True, True]


def test_a_level_of_a_long_trace_is_capped_and_can_start_at_the_busiest_hour(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.bench.workload.replay.MAX_LEVEL_REQUESTS", 3)
    path = write_trace(tmp_path / "a", *((minute * 60_000, 9, 9) for minute in (0, 70, 125, 130, 135, 200)))
    (notice,) = replay(path).warnings
    assert "3 of the trace's 6" in notice.message
    assert "with 3, is at --trace-start 2h" in notice.message
    assert [time_s / 60 for time_s, _ in replay(path, trace_start_s=7200).one_pass()] == [0, 5, 10, 75]
    assert (replay(path, requests=9).level_requests, replay(path, requests=9).warnings) == (6, [])
    with pytest.raises(SettingsError, match="past the trace's end"):
        replay(path, trace_start_s=1e6)


def test_memory_does_not_grow_with_the_lines(tmp_path):
    def peak_bytes(count):
        random = Random(0)
        path = write_trace(tmp_path / "a", *((random.randrange(10**7), 600, 9, [0, n]) for n in range(count)))
        tracemalloc.start()
        try:
            assert sum(1 for _ in replay(path).one_pass()) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # A list of one small object for each line would add over 100 kB.
    assert peak_bytes(4000) < peak_bytes(400) + 50_000


PIECES = [*b'\n\r",;-.0 {}[]:e\0\xff', b"1e999", b"null", b"true", b"9" * 5000, b"\xff\xfe", b"ms", "²".encode()]


@settings(max_examples=400)
@given(
    st.sampled_from([*LAYOUTS.values(), lines([0, 1, 2], more=', "hash_ids": [1], "block_size": 512')]),
    st.lists(st.tuples(st.integers(0, 250), st.integers(0, 6), st.sampled_from(PIECES)), min_size=1, max_size=3),
)
def test_a_damaged_trace_is_read_or_refused(tmp_path_factory, text, damage):
    data = bytearray(text.encode())
    for start, length, piece in damage:
        data[start % len(data) : start % len(data) + length] = bytes([piece]) if isinstance(piece, int) else piece
    (path := tmp_path_factory.getbasetemp() / "damaged").write_bytes(data)
    try:
        arrivals = list(replay(path, 2048).one_pass())
    except SettingsError as error:
        assert str(error).isprintable()  # noqa: PT017
        return
    times = [time_s for time_s, _ in arrivals]
    assert times == sorted(times)
    assert times[0] == 0
    assert all(planned.build().output_tokens > 0 for _, planned in arrivals)


@pytest.mark.parametrize("gap_ms", [0, 1])
def test_each_follow_up_finds_its_parent_in_a_few_steps(tmp_path, monkeypatch, gap_ms):
    line = {"input_length": 20, "output_length": 2, "hash_ids": [1], "follows": 1}
    (path := tmp_path / "a").write_text(
        "".join(json.dumps(line | {"timestamp": n * gap_ms}) + "\n" for n in range(999))
    )
    database, hundreds_of_steps = sqlite3.connect(""), []
    database.set_progress_handler(lambda: hundreds_of_steps.append(1), 100)
    monkeypatch.setattr(sqlite3, "connect", lambda *_, **__: database)
    trace = Trace(path, unit=None, block_tokens=None, needs_times=True)
    requests = list(trace.requests())
    assert [(each.parent_line, each.follow_ups) for each in requests] == [(n or None, n < 998) for n in range(999)]
    assert len(hundreds_of_steps) < 5 * len(requests)
