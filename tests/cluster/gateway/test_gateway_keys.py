"""The gateway owns the keys, their limits and their usage."""

from support.gateway import scripted_cluster
from support.keys import bearer, named_key
from support.scripted import say
from support.server import wait_for
from tokenmill.cluster.prefixes import prefix_hashes

COMPLETIONS = "/v1/completions"


def test_a_retried_request_counts_once_and_its_usage_reaches_the_gateway():
    with scripted_cluster(keys=(named_key("sales", requests_per_minute=1, tokens_per_minute=6),)) as cluster:
        first, second = cluster.replicas
        reply = cluster.begin(COMPLETIONS, {"prompt": "1234"}, headers=bearer("sales"))
        first.model.next_request()
        cluster.kill(first)
        say(second.model.next_request(), "a", finish_reason="stop")
        assert (reply.result().status_code, reply.result().headers["x-ratelimit-remaining-tokens"]) == (200, "2")
        (row,) = wait_for(lambda: cluster.get("/stats/usage", headers=bearer("sales")).json()["usage"])
        assert (row["key_name"], row["requests"], row["prompt_tokens"], row["output_tokens"]) == ("sales", 1, 4, 1)


def test_prompts_are_routed_alike_only_if_their_salt_is_the_same():
    body = b'{"prompt": "%s"}' % (b"x" * 200)
    sales, again, legal = (prefix_hashes(body, salt) for salt in (b"sales", b"sales", b"legal"))
    assert len(sales) == 3
    assert sales == again
    assert set(sales).isdisjoint(legal + prefix_hashes(body))
