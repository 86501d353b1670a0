"""The whole command on a real Ray cluster of two nodes. It is one test, because Ray is slow to start."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil

from support.models import write_tiny_llama
from support.ray_nodes import is_alive, ray_nodes, replica_processes
from support.server import PATIENCE_S, events, running_server, wait_for

COMPLETIONS = "/v1/completions"
USERS = 10
BATCH = 6  # above Ray's default cap on a replica's requests
ENDLESS = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
SHORT = {"prompt": "Hi", "max_tokens": 4, "temperature": 0, "ignore_eos": True}


def gauge(server, name):
    """By replica, of those that are up."""
    text = server.get("/metrics").text

    def values(metric):
        return dict(re.findall(rf'^{metric}{{.*replica="(\w+)".*}} (\S+)$', text, re.MULTILINE))

    up = values("tokenmill_replica_up")
    return {replica: float(value) for replica, value in values(f"vllm:{name}").items() if float(up[replica])}


def lost_requests(server):
    return {record["id"] for record in server.records() if record.get("error_code") == "replica_lost"}


def text_of(reply):
    assert reply.status_code == 200, reply.text
    pieces = events(reply.text) if reply.text.startswith("data:") else [reply.json()]
    return "".join(piece["choices"][0]["text"] for piece in pieces)


def conversations_stay_with_their_replicas(server):
    def cached_tokens(*turns):
        messages = [{"role": "user", "content": turn} for turn in turns]
        reply = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    openings = [f"{user} " + "something " * 220 for user in range(USERS)]
    assert all(cached_tokens(opening) < 200 for opening in openings)
    # One may stray, on a machine so busy that its replica takes seconds to respond.
    assert sum(cached_tokens(opening, "Go on.") > 200 for opening in openings) >= USERS - 1


def a_killed_replica_leaves_nobody_waiting(server, victim):
    expected = text_of(server.post(COMPLETIONS, SHORT))
    with ExitStack() as stack, ThreadPoolExecutor(2 * BATCH + 4) as pool:
        client = stack.enter_context(httpx.Client(timeout=PATIENCE_S, trust_env=False, verify=False))
        streams = [
            stack.enter_context(client.stream("POST", server.url + COMPLETIONS, json=ENDLESS)) for _ in range(2 * BATCH)
        ]
        wait_for(lambda: list(gauge(server, "num_requests_running").values()) == [BATCH] * 2, "two full batches")
        queued = [pool.submit(server.post, COMPLETIONS, SHORT | {"stream": n < 2}) for n in range(4)]
        wait_for(lambda: list(gauge(server, "num_requests_waiting").values()) == [2, 2], "two queues")

        victim.kill()
        wait_for(lambda: len(lost_requests(server)) == BATCH, "the broken streams' records")
        broken = [stream for stream in streams if stream.headers["x-request-id"] in lost_requests(server)]
        assert [events(stream.read().decode())[-1]["error"]["code"] for stream in broken] == ["replica_lost"] * BATCH
        for stream in streams:
            stream.close()  # which makes room for the queue, if the survivor learns that its clients have left
        assert [text_of(reply.result()) for reply in queued] == [expected] * 4


def figures_cover_the_cluster(server, replicas):
    def count(**filters):
        return len(server.get("/stats/requests", params={"limit": 1000, **filters}).json()["requests"])

    wait_for(lambda: count() == 2 * USERS + 1 + 2 * BATCH + 4, "one record for each request")
    counts = {name: count(replica=name) for name in {*replicas, *gauge(server, "num_requests_running")}}
    assert all(counts[name] >= BATCH for name in replicas)
    assert sum(counts.values()) == count()


def test_two_nodes(tmp_path):
    model = write_tiny_llama(tmp_path / "tiny", max_position_embeddings=2**17)
    flags = ("--replicas", 2, "--max-concurrent", BATCH, "--log-format", "json", "--shutdown-timeout", 0)
    with (
        ray_nodes(2) as nodes,
        running_server(model, *flags, "--ray-address", nodes.address, env=nodes.environment) as server,
    ):
        wait_for(lambda: len(gauge(server, "num_requests_running")) == 2, "both replicas' figures")
        first_names, first_processes = set(gauge(server, "num_requests_running")), replica_processes(nodes.process)
        assert len(first_names) == len({process.parent() for process in first_processes}) == 2
        for process in [psutil.Process(server.process.pid), *nodes.process.children(recursive=True)]:
            for connection in process.net_connections():
                assert connection.laddr.ip.endswith("127.0.0.1"), (process, connection)

        conversations_stay_with_their_replicas(server)
        a_killed_replica_leaves_nobody_waiting(server, first_processes[0])
        wait_for(lambda: list(gauge(server, "num_requests_running").values()) == [0, 0], "the replica to come back")
        figures_cover_the_cluster(server, first_names)

        processes = replica_processes(nodes.process)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE_S) == 0
        wait_for(lambda: not any(map(is_alive, processes)), "the replicas to end")
        assert "Traceback" not in server.log()
