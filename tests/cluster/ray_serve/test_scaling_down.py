"""A replica that Serve takes away for want of work."""

import sys
from contextlib import ExitStack

import psutil
import pytest

from support.models import write_tiny_llama
from support.monitors import Scrape
from support.ray_nodes import is_alive, replica_processes
from support.server import read_until, running_server, wait_for

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
BATCH = 8
ENDLESS = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
SHORT = ENDLESS | {"max_tokens": 20}

# The command itself, but for the five minutes of waiting.
_IMPATIENT_COMMAND = """
from tokenmill.cluster.ray_serve.environment import prepare_environment
prepare_environment(local=True)
from tokenmill.cluster.ray_serve import deployment
deployment.DOWNSCALE_DELAY_S, deployment.LOOK_BACK_S = 1, 11
from tokenmill.cli import main
main()
"""


class Counters:
    """Each call scrapes, and checks that no counter or bucket has fallen or vanished."""

    def __init__(self, server):
        self._server, self._before = server, {}

    def __call__(self):
        scrape = Scrape(self._server.get("/metrics").text)
        rising = [family for family in scrape.families if family.type in ("counter", "histogram")]
        now = {(each.name, *each.labels.items()): each.value for family in rising for each in family.samples}
        assert [series for series, value in self._before.items() if now.get(series, -1) < value] == []
        self._before = now
        return scrape


def by_replica(scrape, name):
    return {sample.labels["replica"]: sample.value for sample in scrape.select(name)}


def serving(server):
    return {model["replica"]: model["running"] + model["pending"] for model in server.get("/stats").json()["models"]}


def stream_on_the_idle_replica(server, load):
    """None if it joined the other's load: Serve sends work a little after a replica has loaded."""
    before = server.in_engine()
    stream = server.send(COMPLETIONS, ENDLESS)
    wait_for(lambda: server.in_engine() > before, "the request to arrive")
    if all(serving(server).values()):
        return stream
    load.enter_context(stream)
    return None


def takes_new_work(server):
    """Equally busy replicas are picked at random, so one of two is missed once in half a million times."""
    ids = [server.post(COMPLETIONS, SHORT | {"max_tokens": 1}).headers["x-request-id"] for _ in range(20)]
    return {server.record(each)["replica"] for each in ids}


def test_a_replica_that_is_scaled_away_finishes_its_answers_and_keeps_its_counts(tmp_path):
    model = write_tiny_llama(tmp_path / "tiny", max_position_embeddings=2**17)
    flags = ("--replicas", "1:2", "--max-concurrent", BATCH, "--log-format", "json")
    command = (sys.executable, "-c", _IMPATIENT_COMMAND, "serve")
    with running_server(model, *flags, command=command) as server, ExitStack() as stack:
        counters = Counters(server)
        streams = [stack.enter_context(server.send(COMPLETIONS, ENDLESS))]
        read_until(streams[0], b"data: ")
        with ExitStack() as load:
            for _ in range(2 * BATCH):
                load.enter_context(server.send(COMPLETIONS, ENDLESS))
            wait_for(lambda: len(serving(server)) == 2, "a second replica")
            streams.append(stack.enter_context(wait_for(lambda: stream_on_the_idle_replica(server, load))))
            counters()
        wait_for(lambda: list(serving(server).values()) == [1, 1], "one stream on each")
        # One byte short, so that each replica has an answer to give whenever we choose.
        unfinished = [stack.enter_context(server.send(COMPLETIONS, SHORT, missing_bytes=1)) for _ in streams]
        processes = replica_processes(psutil.Process(server.process.pid))

        (staying,) = wait_for(lambda: len(names := takes_new_work(server)) == 1 and names, "one to be retired")
        (leaving,) = serving(server).keys() - {staying}
        for connection in unfinished:
            connection.sendall(b" ")
            assert b'"finish_reason":"length"' in read_until(connection, b"data: [DONE]").replace(b" ", b"")
        tokens = by_replica(counters(), "vllm:generation_tokens_total")[leaving]
        wait_for(lambda: by_replica(counters(), "vllm:generation_tokens_total")[leaving] > tokens + 100, "its stream")
        for stream in streams:
            stream.close()
        wait_for(lambda: sum(map(is_alive, processes)) == 1 and serving(server) == {staying: 0}, "it to leave")

        assert f"Replica {leaving} has left" in server.log()
        assert "is lost" not in server.log()
        assert server.post(COMPLETIONS, SHORT).status_code == server.get("/health").status_code == 200
        wait_for(lambda: figures_agree(server, counters(), leaving), "the last records")
        assert by_replica(counters(), "tokenmill_replica_up") == {staying: 1, leaving: 0}
        of_leaver = server.get("/stats/requests", params={"replica": leaving, "limit": 2}).json()["requests"]
        assert [request["outcome"] for request in of_leaver] == ["client_left", "ok"]
        assert of_leaver[1]["output_tokens"] == SHORT["max_tokens"]
        assert "Traceback" not in server.log()


def figures_agree(server, scrape, leaving):
    """The log, /stats and /metrics, for the whole cluster and for the replica that has left."""
    records, stats = server.records(), server.get("/stats").json()
    assert stats["requests"]["failed"] == 0
    assert leaving in stats["replicas"]
    assert by_replica(scrape, "vllm:num_requests_running")[leaving] == 0
    counted = sum(sample.value for sample in scrape.select("tokenmill_requests_total"))
    of_leaver = server.get("/stats", params={"replica": leaving}).json()["requests"]["total"]
    return len(records) == stats["requests"]["total"] == counted and of_leaver == sum(
        record["replica"] == leaving for record in records
    )
