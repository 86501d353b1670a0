"""A key's limits: the arithmetic on a clock that the test moves, and then on one server and across replicas."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import openai
import pytest

from support.gateway import scripted_cluster
from support.keys import bearer, named_key
from support.scripted import say, scripted_server
from support.server import wait_for
from tokenmill.config.settings import ServerSettings
from tokenmill.server import allowance, rate_limits
from tokenmill.server.keys import Key
from tokenmill.server.rate_limits import RateLimiter
from tokenmill.types.caller import Caller

COMPLETIONS = "/v1/completions"
KEYS = (
    named_key("few", requests_per_minute=2),
    *(named_key(name, tokens_per_minute=20) for name in ("short", "running", "left")),
    named_key("free"),
)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(time=1000.0)
    monkeypatch.setattr(rate_limits, "now", lambda: clock.time)
    return clock


@pytest.mark.parametrize("seed", range(5))
def test_no_minute_exceeds_a_limit_and_retry_after_is_neither_early_nor_late(clock, seed):
    async def play():
        draw, limiter, admitted = random.Random(seed), RateLimiter(), []
        key = Key(Caller("sales"), requests_per_minute=draw.choice([3, 1000]), tokens_per_minute=500)
        waits = 0
        for _ in range(300):
            clock.time += draw.expovariate(0.3)
            tokens = draw.randint(1, 200)
            if (admission := await limiter.meter(key).admit(tokens)).refusal:
                waits += 1
                clock.time += int(admission.headers["retry-after"]) - 1
                if key.requests_per_minute == 1000:  # Otherwise this early attempt could use up a request.
                    assert (await limiter.meter(key).admit(tokens)).refusal
                clock.time += 1
                if (admission := await limiter.meter(key).admit(tokens)).refusal:
                    # A refusal for too many requests comes before the prompt is counted.
                    assert key.requests_per_minute == 3
                    assert "tokens" in admission.refusal
                    continue
            admitted.append((clock.time, tokens))
            last_minute = [count for time, count in admitted if time > clock.time - 60]
            assert len(last_minute) <= key.requests_per_minute
            assert int(admission.headers["x-ratelimit-remaining-tokens"]) == 500 - sum(last_minute) >= 0
        assert waits > 20

    asyncio.run(play())


def test_a_prompt_that_never_ran_is_given_back_even_after_its_minute(clock):
    async def play():
        limiter, key = RateLimiter(), Key(Caller("sales"), tokens_per_minute=100)
        for waited_s in (0, 61):
            meter = limiter.meter(key)
            await meter.admit(80)
            clock.time += waited_s
            await limiter.meter(key).admit()
            meter.settle(0)
            assert (await limiter.meter(key).admit()).headers["x-ratelimit-remaining-tokens"] == "100"

    asyncio.run(play())


@contextmanager
def one_server():
    with scripted_server(server_settings=ServerSettings(keys=KEYS)) as server:
        server.next_model = lambda: server.model
        yield server


@contextmanager
def two_replicas():
    with scripted_cluster(keys=KEYS) as cluster:

        def next_model():
            """The replicas take turns, so a limit holds only if they share it."""
            cluster.replicas.reverse()
            return cluster.replicas[0].model

        cluster.next_model = next_model
        yield cluster


@pytest.fixture(scope="module", params=[one_server, two_replicas])
def server(request):
    with request.param() as server:
        yield server


@contextmanager
def running(server, key, prompt, **fields):
    """Gives the engine's request, and the future of the reply."""
    model = server.next_model()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.post, COMPLETIONS, {"prompt": prompt, **fields}, headers=bearer(key))
        yield model.next_request(), reply


def answered(server, key, prompt="Hi", answer="a", **fields):
    with running(server, key, prompt, **fields) as (request, reply):
        say(request, *answer, finish_reason="stop")
        return reply.result()


def tokens_left(server, key):
    """An invalid request uses no tokens, but is told how many there are."""
    reply = server.post(COMPLETIONS, {}, headers=bearer(key))
    assert reply.status_code == 400
    return int(reply.headers["x-ratelimit-remaining-tokens"])


def test_the_third_request_of_two_is_refused_as_each_client_expects(server):
    replies = [answered(server, "few", stream=stream) for stream in (False, True)]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["1", "0"]
    assert "x-ratelimit-limit-tokens" not in replies[0].headers

    with pytest.raises(openai.RateLimitError, match="may send 2 requests a minute") as refusal:
        server.openai("few").chat.completions.create(model="mill", messages=[])
    headers = refusal.value.response.headers
    assert (refusal.value.code, headers["x-ratelimit-limit-requests"]) == ("rate_limit_exceeded", "2")
    assert 1 < int(headers["retry-after"]) <= 60
    assert 0 < float(headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 60
    with pytest.raises(anthropic.RateLimitError):
        server.anthropic("few").messages.create(model="mill", max_tokens=1, messages=[])
    for path in ("/api/chat", "/v1/embeddings", "/v1/responses", "/infill", "/generate", "/"):
        assert server.post(path, {}, headers=bearer("few")).status_code == 429

    unlimited = answered(server, "free")
    assert unlimited.status_code == 200
    assert not [name for name in unlimited.headers if "ratelimit" in name]


def test_prompts_and_answers_count_and_a_prompt_that_can_never_fit_says_so(server):
    assert answered(server, "short", "12345", "abcdefg").headers["x-ratelimit-remaining-tokens"] == "15"
    refusal = server.post(COMPLETIONS, {"prompt": "123456789"}, headers=bearer("short"))
    assert (refusal.status_code, refusal.headers["x-ratelimit-remaining-tokens"]) == (429, "8")
    assert "has used 12, and needs 9 more" in refusal.json()["error"]["message"]
    assert "x-should-retry" not in refusal.headers
    hopeless = server.post(COMPLETIONS, {"prompt": "x" * 21}, headers=bearer("short"))
    assert (hopeless.status_code, hopeless.headers["x-should-retry"]) == (429, "false")
    assert answered(server, "short", "12345678", "never cut short").json()["choices"][0]["text"] == "never cut short"


def test_an_answer_counts_while_it_is_written(server, monkeypatch):
    monkeypatch.setattr(allowance, "SETTLE_EVERY_S", 0.01)
    with running(server, "running", "123") as (request, _):
        assert tokens_left(server, "running") == 17
        say(request, *"abcde")
        wait_for(lambda: tokens_left(server, "running") == 12)
        say(request, "f", finish_reason="stop")
    assert tokens_left(server, "running") == 11


def test_a_request_that_ends_in_the_queue_costs_no_tokens(server):
    with running(server, "left", "123") as (request, _):
        server.next_model().cancel(request)
    assert tokens_left(server, "left") == 20
