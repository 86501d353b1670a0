import json
import signal
import subprocess
import sys

import pytest

from support.load_tests import load_test, write_trace
from support.scripted_server import scripted_server
from support.server import PATIENCE_S, TOKENMILL, environment, run_tokenmill, running_server, wait_for
from tokenmill import __version__
from tokenmill.bench.client.protocols import PROTOCOLS
from tokenmill.bench.results import dump_results, load_results

KEY = "sk-very-secret-key"


def test_a_run_writes_its_report_keeps_the_key_out_and_overwrites_nothing(tmp_path):
    script = {"api_key": KEY, "fault": lambda number: 500 if number == 3 else None, "error_text": f"bad {KEY}"}
    with scripted_server(**script) as server:
        command = ["bench", server.url.removeprefix("http://") + "/v1", "--users", "1,2", "--requests", "4"]
        command += ["--input-tokens", "32", "--output-tokens", "8", "--out", tmp_path, "--api-key", KEY]
        done = run_tokenmill(*command, "--extra-body", json.dumps({"user": KEY}), env={"PYTHONIOENCODING": "ascii"})
        written = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
        again = run_tokenmill(*command)
    assert done.returncode == 0, done.stderr
    assert "request sent to first token" in done.stdout
    assert "HTTP 500: bad [API key]" in done.stdout
    assert (
        sorted(name.rpartition(".")[2] for name in written)
        == ["csv"] * 2 + ["html", "json"] + ["png"] * 5 + ["svg"] * 5
    )
    assert not any(KEY.encode() in content for content in (*written.values(), (done.stdout + done.stderr).encode()))
    first, second = json.loads(written["results.json"])["levels"]
    assert (first["users"], first["requests"], first["errors"]["internal"], second["users"]) == (1, 4, 1, 2)
    assert first["ttft_s"].keys() >= {"mean", "min", "max", "p50", "p95", "p99"}
    assert (again.returncode, "--overwrite" in again.stderr) == (1, True)
    assert (tmp_path / "results.json").read_bytes() == written["results.json"]


def test_a_missed_objective_is_a_failing_exit(tmp_path):
    with scripted_server(ttft_s=0.01) as server:
        flags = ["--slo", "ttft.p95<5ms", "--slo", "itl.p95<60s", "--output-tokens", "5", "--json"]
        done = run_tokenmill("bench", *flags, server.url, cwd=tmp_path)
    document = json.loads(done.stdout)
    assert (done.returncode, document["answer"]["met"]) == (3, False)
    assert (document["version"], document["tokenmill_version"]) == (2, __version__)
    assert [level["requests"] for level in document["levels"]] == [20]
    (page,) = tmp_path.glob("bench-*/report.html")
    assert page.read_text().index("No level meets") < page.read_text().index("System throughput")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_keeps_the_finished_levels(tmp_path, stop):
    with scripted_server(fault=lambda number: "hang" if number >= 3 else None) as server:
        command = [*TOKENMILL, "bench", server.url, "--requests", "2", "--output-tokens", "8", "--out", tmp_path]
        with subprocess.Popen(command, env=environment(), preexec_fn=_default_interrupt) as process:
            try:
                wait_for(lambda: len(server.load) == 5, "the second level")
                assert load_results(tmp_path).status == "running"
                process.send_signal(stop)
                assert process.wait(PATIENCE_S) == 130
            finally:
                process.kill()
    results = load_results(tmp_path)
    assert (results.status, [level.users for level in results.levels]) == ("interrupted", [1])
    assert (tmp_path / "report.html").exists()


def _default_interrupt():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it ignored


def test_compare_warns_before_its_ratios(tmp_path):
    for name, tokens in (("a", "8"), ("b", "6")):
        with scripted_server() as server:
            (tmp_path / f"{name}.json").write_text(dump_results(load_test(server.url, output_tokens=tokens)))
    done = run_tokenmill("bench", "compare", "a.json", "b.json", "--out", "both", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.index("output length differs: 8 in a, 6 in b") < done.stdout.index("Ratio")
    (comparison,) = json.loads((tmp_path / "both" / "comparison.json").read_text())["comparisons"]
    assert comparison["ratios"][0]["key"] == "output_tokens_per_s"


def test_the_command_imports_nothing_heavy_until_it_runs():
    code = (
        "import sys, tokenmill.cli.bench; print([name for name in sys.modules if name.startswith('tokenmill.bench')])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_against_tokenmill_lengths_are_exact_and_each_level_has_the_servers_view(tiny_model):
    with running_server(tiny_model, "--api-key", KEY, "--max-concurrent", "1", "--threads", "1") as server:
        runs = [
            load_test(server.url, api_key=KEY, protocol=protocol, users=(1, 3), requests=3, input_tokens="100")
            for protocol in ("chat", "completions", "responses", "anthropic", "ollama", "inferflow")
        ]
    for results in runs:
        assert (results.server.software, results.server.max_concurrent) == ("tokenmill", 1)
        assert results.server.hardware
        for level in results.levels:
            assert (level.failures, level.input_tokens.min, level.input_tokens.max) == (0, 100, 100)
            assert level.server_view.requests == 3
            assert level.server_view.stages_s.keys() >= {"queue", "prefill", "decode"}
    assert {level.output_tokens.min for results in runs[:5] for level in results.levels} == {8}


def test_answers_from_documents_are_timed_by_stage_on_both_routes(tiny_model, tmp_path):
    with running_server(tiny_model, "--threads", 1) as server:
        flags = ["--protocol", "generate", "--users", "1,2", "--requests", "2", "--output-tokens", "5"]
        done = run_tokenmill("bench", f"{server.url}/generate", *flags, "--out", tmp_path)
        chat = load_test(server.url, model="tiny+documents")
    assert done.returncode == 0, done.stderr
    for results in (load_results(tmp_path), chat):
        level = results.levels[-1]
        assert (results.server.software, results.warnings, level.failures) == ("tokenmill", [], 0)
        assert level.stages_s["overall"].mean >= level.stages_s["prefill"].mean > 0
        assert {notice.code for notice in level.warnings} & {"no_search", "input_lengths"} == {"no_search"}
    assert (tmp_path / "stages-of-an-answer.png").read_bytes().startswith(b"\x89PNG")


def test_against_tokenmill_traces_batch_files_and_conversations_arrive_whole(tiny_model, tmp_path):
    question, rules = [{"role": "user", "content": "Why?"}], "Answer in rhyme. " * 5
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "system", "content": rules}, *question], "max_tokens": 5},
        "/v1/responses": {"input": "Why?", "instructions": rules, "max_output_tokens": 5},
        None: {"messages": question, "system": rules, "max_tokens": 5},
    }
    with running_server(tiny_model, "--threads", 1, "--kv-cache-tokens", 240) as server:
        (cut,) = load_test(server.url, trace=write_trace(tmp_path / "a", (0, 245, 4)), too_long="cut").levels
        shared = write_trace(tmp_path / "a", (0, 150, 4, [0, 1, 2]), (0, 150, 4, [0, 1, 3]))
        (again,) = load_test(server.url, trace=shared, max_in_flight=1).levels
        batches = []
        for url, body in bodies.items():
            line = {"url": url, "body": body} if url else {"custom_id": "a", "params": body}
            (path := tmp_path / "batch.jsonl").write_text(json.dumps(line))
            batches.append(load_test(server.url, prompts=path, requests=1, extra_body={"ignore_eos": True}))
        expected = server.post("/v1/chat/completions", bodies["/v1/chat/completions"]).json()["usage"]["prompt_tokens"]
        talks = [
            load_test(server.url, protocol=name, turns=2, input_tokens="80") for name in PROTOCOLS if name != "generate"
        ]
    assert (cut.input_tokens.max, cut.output_tokens.max) == (236, 4)  # A small cache is as much a limit as the context.
    assert again.raw_requests[1].cached_tokens == 128  # The template costs the two blocks nothing.
    assert [run.workload.protocol for run in batches] == ["chat", "responses", "anthropic"]
    assert {(run.levels[0].input_tokens.max, run.levels[0].output_tokens.max) for run in batches} == {(expected, 5)}
    for run in talks:
        first, second = run.levels[0].raw_requests
        assert (second.turn, second.error) == (2, None)
        assert second.input_tokens > 2 * first.input_tokens
        assert second.cached_tokens >= 64
