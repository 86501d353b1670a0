"""guidellm, lm-eval and Open WebUI, unchanged. scripts/check-clients installs them and runs this."""

import json
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

from support.browser import LAPTOP, chromium
from support.encoders import MINILM
from support.models import SMOL
from support.programs import require
from support.server import environment, running_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

_STARTUP_S = 1200  # Open WebUI imports hundreds of packages and migrates a database
_PRIVATE = {
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "true",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",  # the server has fetched the model by then
    "SCARF_NO_ANALYTICS": "true",
}
_QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Rome", "a kind of cheese"]),
    ("What do cows drink?", ["water", "petrol", "čaj s mlékem 🙂"]),
    ("Which planet do we live on?", ["Earth", "Mars", "the planet Jupiter"]),
    ("What colour is grass?", ["green", "purple", "none at all"]),
    ("What is the opposite of hot?", ["cold", "warm", "very hot indeed"]),
    ("Which animal barks?", ["a dog", "a cat", "the goldfish"]),
]


@pytest.fixture(scope="module")
def server():
    flags = ["--weights", "F32", "--kv-cache", "F32", "--max-context", 2048, "--threads", 1, "--log-format", "json"]
    with running_server(SMOL, MINILM, *flags) as server:
        yield server


def run(program, *arguments, cwd):
    variables = environment(_PRIVATE | {"HF_DATASETS_CACHE": str(cwd / "datasets")})
    done = subprocess.run(
        [require(program), *map(str, arguments)], cwd=cwd, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_guidellm_gets_the_lengths_that_it_asks_for(server, tmp_path):
    earlier = len(server.records())
    run(
        *("guidellm", "run", "--disable-console-interactive", "--output", "kind=json,path=report.json"),
        *("--backend", f"kind=openai_http,target={server.url}"),
        *("--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=4"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8"),
        cwd=tmp_path,
    )
    metrics = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["metrics"]
    # On a busy machine guidellm can shut down before it has counted its last answer, so the server's count decides.
    assert [(record["status"], record["output_tokens"]) for record in server.records()[earlier:]] == [(200, 8)] * 4
    assert metrics["request_totals"]["successful"] == metrics["request_totals"]["total"] >= 3
    assert metrics["output_token_count"]["successful"]["mean"] == 8


def write_tasks(folder):
    lines = [json.dumps({"question": question, "answers": answers}) for question, answers in _QUESTIONS]
    (folder / "questions.jsonl").write_text("\n".join(lines))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "answers", "doc_to_target": 0},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{answers[0]}}",
            "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


def evaluate(folder, backend, settings):
    """For each task, the model's raw responses in the order of the questions."""
    run(
        *("lm-eval", "run", "--model", backend, "--model_args", settings, "--device", "cpu", "--batch_size", 4),
        *("--include_path", folder, "--tasks", "choose,write", "--log_samples", "--output_path", folder / backend),
        cwd=folder,
    )
    responses = {}
    for task in ("choose", "write"):
        (path,) = (folder / backend).rglob(f"samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda sample: sample["doc_id"])
        responses[task] = [response for sample in samples for response in sample["filtered_resps"]]
    return responses


def test_lm_eval_scores_equal_those_of_its_transformers_backend(server, tmp_path):
    write_tasks(tmp_path)
    ours = evaluate(tmp_path, "local-completions", f"model={SMOL},base_url={server.url}/v1/completions")
    theirs = evaluate(tmp_path, "hf", f"pretrained={SMOL},dtype=float32")

    assert len(ours["choose"]) == 3 * len(_QUESTIONS)
    pairs = list(zip(ours["choose"], theirs["choose"], strict=True))
    largest = max(abs(float(our[0]) - float(their[0])) for our, their in pairs)
    print(f"Largest difference in a log-likelihood: {largest:.1e}")
    assert largest < 1e-3
    assert all(our[1] == their[1] for our, their in pairs)  # whether the answer is the greedy one
    assert ours["write"] == theirs["write"]


@contextmanager
def open_webui(server, folder, protocol):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "DATA_DIR": str(folder),
        "OPENAI_API_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "none",
        "OLLAMA_BASE_URL": server.url,
        **{f"ENABLE_{name}_API": str(name == protocol) for name in ("OPENAI", "OLLAMA")},
        "RAG_EMBEDDING_ENGINE": "openai",
        "RAG_EMBEDDING_MODEL": MINILM,
        "DEFAULT_MODEL_PARAMS": '{"temperature": 0}',  # So small a model often samples a wrong answer.
        "WEBUI_AUTH": "false",
        "OFFLINE_MODE": "true",
        **{f"ENABLE_{name}": "false" for name in ("VERSION_UPDATE_CHECK", "COMMUNITY_SHARING")},
        **{f"ENABLE_{name}_GENERATION": "false" for name in ("TITLE", "TAGS", "FOLLOW_UP")},  # minutes of work
    }
    if protocol == "OLLAMA":  # Ollama's list cannot turn them off, and they alone overflow this model's context.
        settings["DEFAULT_MODEL_METADATA"] = '{"capabilities": {"builtin_tools": false}}'
    command = [require("open-webui"), "serve", "--host", "127.0.0.1", "--port", str(port)]
    log = folder / "open-webui.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment(_PRIVATE | settings), stdout=output, stderr=output
        )
    try:
        for _ in range(_STARTUP_S):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            if _is_up(f"http://127.0.0.1:{port}/health"):
                break
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-3000:])


def _is_up(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.mark.parametrize(("protocol", "route"), [("OPENAI", "/v1/chat/completions"), ("OLLAMA", "/api/chat")])
def test_open_webui_chats(server, tmp_path, protocol, route):
    earlier = len(server.records())
    with open_webui(server, tmp_path, protocol) as url, chromium(require("chromium")) as browser:
        page = browser.new_page(viewport=LAPTOP)
        page.set_default_timeout(180_000)
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        try:
            page.goto(url)
            page.get_by_role("button", name="Okay, Let's Go!").click()
            page.locator("#model-selector-model-button").click()
            page.get_by_role("option").filter(has_text="SmolLM2").wait_for()
            # Only OpenAI's list has a way to hide an encoder.
            assert protocol == "OLLAMA" or not page.get_by_role("option").filter(has_text="MiniLM").count()
            page.get_by_role("option").filter(has_text="SmolLM2").click()

            page.locator("#chat-input").fill("What is the capital of France? Answer in one word.")
            page.keyboard.press("Enter")
            expect(page.get_by_text("Paris").first).to_be_visible(timeout=180_000)
        finally:
            page.screenshot(path=tmp_path / "open-webui.png")
    assert all(record["status"] in (200, 499) for record in server.records())
    assert {record["route"] for record in server.records()[earlier:]} == {route}
