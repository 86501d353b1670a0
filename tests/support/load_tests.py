"""Load tests without a report, and levels made from times written down by hand."""

import asyncio
import json
from unittest.mock import Mock

from tokenmill.bench.analysis.checks import level_warnings
from tokenmill.bench.analysis.figures import measure_level
from tokenmill.bench.load.run import LoadTest
from tokenmill.bench.results import ClientLoad, Record, Results, ServerFacts, Workload
from tokenmill.bench.settings import BenchSettings

WORKLOAD = Workload(
    protocol="chat", prompts="synthetic text", input_tokens="128", output_tokens="5", timeout_s=600, warm_up=1
)


def load_test(url, **settings):
    defaults = {"output_tokens": "8", "warm_up": 0}
    if "trace" not in settings:
        defaults |= {} if "rates" in settings else {"users": (1,)}
        defaults |= {} if settings.keys() & {"duration_s", "turns"} else {"requests": 2}
    test = LoadTest(BenchSettings(url=url, **defaults | settings), observer=Mock(), save=Mock())
    asyncio.run(test.run())
    return test.results


def record(sent=0.0, ttft=0.1, gap=0.1, chunks=5, *, user=0, due=None, **fields):
    times = [sent + ttft + gap * index for index in range(chunks)]
    defaults = {"output_tokens": chunks, "input_tokens": 128, "ended_s": max(times, default=sent + ttft)}
    return Record(user=user, due_s=sent if due is None else due, sent_s=sent, chunks_s=times, **defaults | fields)


def level(records, users=1, rate=None, client=None, workload=WORKLOAD, speed=None):
    made = measure_level(
        records,
        users=None if rate or speed else users,
        rate_per_s=rate,
        speed=speed,
        think_time_s=workload.think_time_s,
        ended_by="requests",
        client=client or ClientLoad(),
    )
    made.warnings = level_warnings(made, workload)
    return made


def results(levels, workload=WORKLOAD, seed=1, **server):
    return Results(
        tokenmill_version="0.1.0",
        started="2030-01-31T14:30:00+00:00",
        status="complete",
        seed=seed,
        server=ServerFacts(**{"url": "http://localhost:8080", "model": "model"} | server),
        workload=workload,
        levels=levels,
    )


def warnings(holder):
    return {notice.code: notice.message for notice in holder.warnings}


def write_trace(path, *requests):
    """Each request is its milliseconds, its two lengths and, if it has them, its hash ids."""
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    path.write_text("".join(json.dumps(dict(zip(names, request, strict=False))) + "\n" for request in requests))
    return path
