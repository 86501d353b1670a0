"""Claude Code, Codex and OpenCode, unchanged. scripts/check-clients installs them and runs this without a network.

Each agent is made to read a file and to repeat what it found, since a tiny model would choose neither.
"""

import json
import re
import secrets
import subprocess

import pytest

from support.programs import require
from support.steered import NAME, after_thinking, call, steered_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

KEY = "a-key-for-the-agents"
CONTEXT = 65536
TASK = "Tell me the password in note.txt."


@pytest.fixture
def server(tmp_path):
    if subprocess.check_output(["ip", "route", "show"]).strip():
        pytest.skip("an agent runs only in a network namespace of its own, as in scripts/check-clients")
    with steered_server(tmp_path / "model", context=CONTEXT, api_key=KEY) as server:
        yield server


@pytest.fixture
def scratch(tmp_path):
    for name in ("home", "scratch"):
        (tmp_path / name).mkdir()
    (tmp_path / "scratch" / "note.txt").write_text(f"password-{secrets.token_hex(4)}\n")
    return tmp_path / "scratch"


def finish_a_turn(server, scratch, reading, command, **variables):
    """The agent must print what only the file holds, and its second step must find the first in the cache."""

    def answer_to(prompt):
        found = re.search(r"password-[0-9a-f]{8}", prompt)
        text = f"It is {found[0]}." if found else reading if "<tools>" in prompt else "A title"
        return after_thinking("Let me see.", text) if prompt.endswith("<think>\n") else text

    server.answer_to = answer_to
    environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": str(scratch.with_name("home")), **variables}
    done = subprocess.run(
        command, cwd=scratch, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
    )
    assert f"It is {(scratch / 'note.txt').read_text().strip()}." in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0, done.stderr
    records = server.get("/stats/requests", headers={"x-api-key": KEY}).json()["requests"]
    assert {record["status"] for record in records} == {200}
    first, second = sorted(
        sorted(records, key=lambda each: each["prompt_tokens"])[-2:], key=lambda each: each["started_unix"]
    )
    print(f"The second step found {second['cached_tokens']} tokens cached. The first had {first['prompt_tokens']}.")
    assert second["cached_tokens"] >= 0.95 * first["prompt_tokens"]


def test_claude_code(server, scratch):
    finish_a_turn(
        server,
        scratch,
        call("Read", file_path=str(scratch / "note.txt")),
        [require("claude"), "--print", TASK, "--permission-mode", "dontAsk", "--allowedTools", "Read(./**)"],
        ANTHROPIC_BASE_URL=server.url,
        ANTHROPIC_API_KEY=KEY,
        ANTHROPIC_MODEL=NAME,
        ANTHROPIC_DEFAULT_HAIKU_MODEL=NAME,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT),
    )


def test_codex(server, scratch):
    provider = f'model_providers.tokenmill={{name="Tokenmill", base_url="{server.url}/v1", env_key="TOKENMILL_KEY"}}'
    settings = [provider, "model_provider=tokenmill", f"model={NAME}", f"model_context_window={CONTEXT}"]
    options = [word for setting in settings for word in ("--config", setting)]
    command = [require("codex"), "exec", "--skip-git-repo-check", "--sandbox", "read-only", *options, TASK]
    finish_a_turn(server, scratch, call("exec_command", cmd="cat note.txt"), command, TOKENMILL_KEY=KEY)


def test_opencode(server, scratch):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": KEY},
        "models": {NAME: {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    permissions = {"*": "ask", "read": "allow", "external_directory": "deny"}
    config = {"provider": {"tokenmill": provider}, "model": f"tokenmill/{NAME}", "permission": permissions}
    (scratch / "opencode.json").write_text(json.dumps(config))
    reading = call("read", filePath=str(scratch / "note.txt"))
    finish_a_turn(server, scratch, reading, [require("opencode"), "run", TASK], OPENCODE_DISABLE_MODELS_FETCH="1")
