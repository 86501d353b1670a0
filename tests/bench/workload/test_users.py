import json
from dataclasses import replace
from random import Random
from statistics import fmean

import pytest

from support.load_tests import WORKLOAD, level, load_test, record, results, warnings
from support.scripted_server import scripted_server
from tokenmill.bench.analysis.answer import answer
from tokenmill.bench.analysis.objective import Objective
from tokenmill.bench.results import dump_results
from tokenmill.bench.workload.lengths import Lengths
from tokenmill.bench.workload.synthetic import ORDINARY_IDS, Ruler, SyntheticPrompts
from tokenmill.bench.workload.users import Talker

ANSWER = {"role": "assistant", "content": " tok" * 8}


def asked(text):
    return {"role": "user", "content": text}


def test_each_turn_sends_the_conversation_so_far_with_the_real_answers():
    with scripted_server() as server:
        run = load_test(server.url, turns=3, requests=4, input_tokens="50")
    first, second, third, fresh = (served.body["messages"] for served in server.load)
    assert (second[:2], third[:4], len(third)) == ([*first, ANSWER], [*second, ANSWER], 5)
    assert len(fresh) == 1
    assert fresh != first
    assert [served.prompt_tokens for served in server.load] == [50, 108, 166, 50]
    turns = run.levels[0].turns
    assert [(turn.turn, turn.ttft_s.count, turn.input_tokens.mean) for turn in turns] == [
        (1, 2, 50),
        (2, 1, 108),
        (3, 1, 166),
    ]
    assert "tok tok" not in dump_results(run)


def test_every_user_holds_one_whole_conversation():
    with scripted_server() as server:
        (only,) = load_test(server.url, users=(3,), turns=2, think_time_s=0.01).levels
    assert sorted((each.user, each.turn) for each in only.raw_requests) == [(n, t) for n in range(3) for t in (1, 2)]


def test_a_failure_or_a_full_context_starts_a_new_conversation():
    models = {"/v1/models": {"data": [{"id": "scripted", "max_model_len": 150}]}}
    with scripted_server(pages=models, fault=lambda number: 500 if number == 0 else None) as server:
        (only,) = load_test(server.url, turns=4, input_tokens="50").levels
    assert [each.turn for each in only.raw_requests] == [1, 1, 2, 1]
    assert "past turn 2 of 4" in warnings(only)["short_conversations"]


def test_sharegpt_gives_the_questions_and_the_server_the_answers(tmp_path):
    said = [("system", "Be brief."), ("human", "Who?"), ("gpt", "She."), ("human", "When?"), ("gpt", "Now.")]
    (path := tmp_path / "a.json").write_text(
        json.dumps([{"conversations": [{"from": a, "value": b} for a, b in said]}])
    )
    with scripted_server() as server:
        load_test(server.url, prompts=path, turns=3)
    opening = [{"role": "system", "content": "Be brief."}, asked("Who?")]
    assert [served.body["messages"] for served in server.load] == [opening, [*opening, ANSWER, asked("When?")], opening]


def test_single_questions_are_strung_together_and_reasoning_is_not_quoted(tmp_path):
    (path := tmp_path / "a.txt").write_text("Who?\nWhen?")
    with scripted_server(delta_key="reasoning_content") as server:
        load_test(server.url, prompts=path, turns=2)
    assert sorted(turn["content"] for turn in server.load[1].body["messages"]) == ["OK.", "When?", "Who?"]


def test_token_ids_grow_by_the_answers_ids_and_pauses_vary_around_the_think_time():
    prompts = SyntheticPrompts(Ruler(ORDINARY_IDS), Lengths("exact", 10), Lengths("exact", 2), 4, seed=0)
    talker = Talker(prompts, 2, 10.0, None, Random(0))
    first = talker.next().content.ids
    talker.hear(record(answer_ids=[7, 8]))
    second = talker.next().content.ids
    assert (second[:12], len(second)) == ([*first, 7, 8], 18)  # The shared prefix comes only once.
    pauses = [talker.hear(record()) for _ in range(500)]
    assert (min(pauses), fmean(pauses), max(pauses)) == pytest.approx((5, 10, 15), abs=0.4)


def test_the_answer_is_in_people():
    workload = replace(WORKLOAD, turns=2, think_time_s=28)
    # Each answer takes 2 s, so a round takes 30 s.
    records = [record(30 * turn, 1.6, user=user, turn=turn) for turn in (1, 2) for user in range(12)]
    only, objective = level(records, users=12, workload=workload), Objective.parse("ttft.p95<2s")
    only.slo = objective.judge(only)
    found = answer(objective, results([only], workload))
    assert found.headline.startswith("At least 12 people at 120 messages an hour each meet ttft.p95<2s")
