"""The gateway owns the keys, their limits and their usage."""

from dataclasses import replace

from support.gateway import scripted_cluster
from support.keys import bearer, named_key
from support.scripted import say
from support.server import wait_for
from tokenmill.cluster.prefixes import prefix_hashes

COMPLETIONS = "/v1/completions"


def test_a_retried_request_counts_once_and_its_usage_reaches_the_gateway():
    key = named_key("sales", requests_per_minute=1, tokens_per_minute=6)
    with scripted_cluster(keys=(key,), admin_key="admin") as cluster:
        first, second = cluster.replicas
        reply = cluster.begin(
            COMPLETIONS, {"prompt": "1234", "user": "a\nb" + "c" * 999, "service_tier": "flex"}, headers=bearer("sales")
        )
        first.model.next_request()
        cluster.kill(first)
        say(second.model.next_request(), "a", finish_reason="stop")
        assert (reply.result().status_code, reply.result().headers["x-ratelimit-remaining-tokens"]) == (200, "2")
        (row,) = wait_for(lambda: cluster.get("/stats/usage", headers=bearer("sales")).json()["usage"])
        assert (row["key_name"], row["requests"], row["prompt_tokens"], row["output_tokens"]) == ("sales", 1, 4, 1)
        (record,) = cluster.get("/stats/requests", headers=bearer("admin")).json()["requests"]
        assert (record["key_name"], record["user"]) == ("sales", "a\ufffdb" + "c" * 252 + "…")
        assert record["priority"] == "batch"


def test_a_reload_changes_the_keys_for_every_replica_or_refuses_what_it_cannot_change():
    fixed = {}

    def reread():
        running = cluster.settings
        keys = (
            named_key("kept", requests_per_minute=1),
            named_key("new", priority="batch"),
            named_key("no", models=()),
        )
        return replace(running, server=replace(running.server, keys=keys), **fixed)

    def status(key):
        return cluster.post(COMPLETIONS, {}, headers=bearer(key)).status_code

    keys = (named_key("kept", requests_per_minute=5), named_key("revoked"))
    with scripted_cluster(reread=reread, keys=keys, admin_key="admin") as cluster:
        assert [status(key) for key in ("kept", "revoked", "new")] == [400, 400, 401]
        assert cluster.post("/admin/reload", None, headers=bearer("kept")).status_code == 403
        fixed.update(replicas="3", models=(replace(cluster.settings.models[0], weights="Q4"),))
        refusal = cluster.post("/admin/reload", None, headers=bearer("admin"))
        assert refusal.status_code == 400
        assert "server.replicas, models." in refusal.json()["error"]["message"]
        assert [status(key) for key in ("revoked", "new")] == [400, 401]
        fixed.clear()
        assert cluster.post("/admin/reload", None, headers=bearer("admin")).json()["keys"]["removed"] == ["revoked"]
        assert [status(key) for key in ("kept", "revoked", "new")] == [429, 401, 400]
        assert cluster.get("/v1/models", headers=bearer("no")).json()["data"] == []
        assert cluster.post(COMPLETIONS, {"model": "mill"}, headers=bearer("no")).status_code == 403


def test_prompts_are_routed_alike_only_if_their_salt_is_the_same():
    body = b'{"prompt": "%s"}' % (b"x" * 200)
    sales, again, legal = (prefix_hashes(body, salt) for salt in (b"sales", b"sales", b"legal"))
    assert len(sales) == 3
    assert sales == again
    assert set(sales).isdisjoint(legal + prefix_hashes(body))
