import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.cluster import prefixes
from tokenmill.cluster.prefixes import BLOCK_CHARS, MAX_BODY_BYTES, MAX_EXTRA_REQUESTS, Balancer, prefix_hashes

REPLICAS = ["a", "b", "c"]


def chat(*turns, **fields):
    messages = [{"role": "user", "content": turn} for turn in turns]
    return prefix_hashes(json.dumps({**fields, "messages": messages}).encode())


def route(balancer, request_id, hashes):
    chosen = balancer.choose(REPLICAS, hashes)
    balancer.place(request_id, chosen)
    balancer.remember(chosen, hashes)
    return chosen


@given(st.lists(st.text(max_size=200), min_size=1, max_size=5), st.text(max_size=200))
def test_a_later_turn_extends_the_earlier_ones_whatever_the_other_fields(turns, next_turn):
    earlier, later = chat(*turns, seed=1), chat(*turns, next_turn, temperature=0.5, stream=True)
    assert later[: len(earlier)] == earlier
    assert len(earlier) == sum(len(turn) + len("user") for turn in turns) // BLOCK_CHARS


def test_the_same_text_after_a_different_start_shares_nothing():
    assert not set(chat("a" + "x" * 1000)) & set(chat("b" + "x" * 1000))


@pytest.mark.parametrize("body", [{"prompt": "x" * 640}, {"prompt": [7] * 160}, {"text": "x" * 640}])
def test_every_protocols_prompt_counts(body):
    assert len(prefix_hashes(json.dumps(body).encode())) == 10


def test_a_long_body_is_known_by_its_start():
    short, long = chat("word " * 1000), chat("word " * 100_000)
    assert long[: len(short)] == short
    assert len(long) <= MAX_BODY_BYTES // BLOCK_CHARS


@pytest.mark.parametrize("body", [b"", b"[1]", b"\xff\xfe", b"--boundary", b'{"prompt":' + b"[" * 10_000])
def test_a_body_without_a_prompt_has_no_prefix(body):
    assert prefix_hashes(body) == []


def test_conversations_return_to_their_replicas_despite_a_shared_system_prompt():
    balancer, system = Balancer(), "Be brief. " * 20
    homes = [route(balancer, f"first {user}", chat(system, f"{user} " * 100)) for user in range(6)]
    assert Counter(homes) == dict.fromkeys(REPLICAS, 2)
    for user, home in enumerate(homes):
        balancer.release(f"first {user}")
        assert route(balancer, f"second {user}", chat(system, f"{user} " * 100, "And then?")) == home


@pytest.mark.parametrize(("chars", "stay"), [(100, 1), (1100, 3), (50_000, 1 + MAX_EXTRA_REQUESTS)])
def test_a_longer_prefix_is_worth_a_longer_queue_up_to_a_point(chars, stay):
    balancer, hashes = Balancer(), chat("x" * chars)
    chosen = [route(balancer, str(number), hashes) for number in range(stay + 1)]
    assert chosen[:-1] == [chosen[0]] * stay
    assert chosen[-1] != chosen[0]


def test_a_request_counts_once_and_only_until_it_ends():
    balancer = Balancer()
    balancer.place("moved", "a")
    balancer.move("moved", "b")
    balancer.place("short", "a")
    balancer.release("short")
    balancer.move("short", "a")
    balancer.place("other", "c")
    assert {balancer.choose(REPLICAS, []) for _ in range(20)} == {"a"}


def test_the_stalest_prefix_is_forgotten_from_its_end(monkeypatch):
    monkeypatch.setattr(prefixes, "REMEMBERED_BLOCKS", 6)
    balancer = Balancer()
    balancer.remember("a", [1, 2, 3, 4])
    balancer.remember("a", [5, 6, 7, 8])
    balancer.remember("b", [1])
    assert balancer.choose(REPLICAS, [1, 2, 3, 4]) == "a"
    balancer.remember("b", [1, 2, 3])
    assert balancer.choose(REPLICAS, [1, 2, 3, 4]) == "b"
