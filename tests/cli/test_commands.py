"""The commands as a user runs them."""

import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support.models import SMOL, write_tiny_llama
from support.server import PATIENCE_S, TOKENMILL, environment, run_tokenmill
from tokenmill.cli import main, output, terminal


def only_message(result):
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Error: ") == 1
    return result.stderr


def test_the_version_is_the_packages(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert run_tokenmill("--version").stdout == f"tokenmill {project['version']}\n"


def test_help_lists_every_command_without_importing_anything_heavy():
    result = run_tokenmill("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(
        f" {command} " in result.stdout for command in ("serve", "chat", "generate", "bench", "plan", "perplexity")
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "starlette", "httptools", "huggingface_hub"}


def test_a_busy_port_is_reported_before_any_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = only_message(run_tokenmill("serve", "./no-such-model", "--port", port))
    assert f"{port}: the port is already in use" in message
    assert "--port" in message


@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["chat"]], ids=["serve", "chat"])
def test_a_missing_model_ends_in_one_message(command, tmp_path):
    assert "absent.gguf" in only_message(run_tokenmill(*command, tmp_path / "absent.gguf"))


def test_a_truncated_model_ends_in_one_message(tmp_path):
    weights = write_tiny_llama(tmp_path) / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    assert "model.safetensors" in only_message(run_tokenmill("generate", tmp_path, "Hi"))


@pytest.mark.parametrize("variable", ["TOKENMILL_API_KEY", "TOKENMILL_ADMIN_KEY"])
def test_an_empty_key_variable_does_not_open_the_server(variable):
    result = run_tokenmill("serve", "no-such-model", "--port", 0, env={variable: ""})
    assert (result.returncode, f"{variable} is empty" in result.stderr) == (1, True)


def test_running_out_of_memory_ends_in_one_message(monkeypatch):
    def exhaust(settings):
        raise MemoryError

    monkeypatch.setattr(terminal, "loaded_model", exhaust)
    monkeypatch.setattr(sys, "argv", ["tokenmill", "generate", "model", "Hi"])
    with pytest.raises(SystemExit, match=r"Out of memory.*--kv-cache-tokens"):
        main()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Give a prompt"),
        (["Hi", "--temperature", "-1"], "Error: --temperature must"),
        (["Hi", "--top-p", "2"], "Error: --top-p must"),
        ([os.fsdecode(b"\xff")], "UTF-8"),
    ],
)
def test_generate_checks_its_arguments_before_loading(arguments, words):
    assert words in only_message(run_tokenmill("generate", "./no-such-model", *arguments))


@pytest.mark.parametrize("typed", [["--chat"], ["--max-tokens", "256"], ["--stop", "."]], ids=lambda typed: typed[0])
def test_generate_refuses_the_flags_that_an_ini_file_would_ignore(typed):
    assert only_message(run_tokenmill("generate", "queries.ini", *typed)).endswith(f"takes no {typed[0]}.\n")


def test_ctrl_c_during_the_imports_ends_quietly():
    program = """
import sys
class Interrupter:
    def find_spec(self, name, *_):
        if name == "typer":
            raise KeyboardInterrupt
sys.meta_path.insert(0, Interrupter())
from tokenmill.cli import main
main()
"""
    result = subprocess.run([sys.executable, "-c", program], env=environment({}), capture_output=True)
    assert (result.returncode, result.stderr) == (130, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_ends_in_one_message():
    buffered = environment({"PYTHONUNBUFFERED": ""})
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*TOKENMILL, "--version"], env=buffered, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, "Error: [Errno 28] No space left on device\n")


def test_a_character_that_the_output_cannot_encode_is_spelt_out(tiny_model):
    result = run_tokenmill("plan", f"čaj={tiny_model}", env={"PYTHONIOENCODING": "ascii"})
    assert result.stdout.startswith("\\u010daj: ")


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\ufffd[2J\ta\n"), (False, "\x1b[2J\ta\n")])
def test_an_answer_cannot_give_a_terminal_orders(is_terminal, shown, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    output.write("\x1b[2J\ta\n")
    assert capsys.readouterr().out == shown


def test_the_plans_in_the_manual_are_what_the_command_prints(pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    page = Path("docs/guides/capacity.md").read_text()
    examples = re.findall(r"^\$ tokenmill (.+)\n([^$`]+)", page, re.MULTILINE)
    assert examples
    machine = {"TOKENMILL_DEVICES": "cpu", "TOKENMILL_THREADS": "2"}
    for command, shown in examples:
        assert shown.removeprefix("...").strip() in run_tokenmill(*command.split(), env=machine).stdout


def test_generate_prints_only_the_completion():
    prompt = "one two three four five six seven eight. " * 3 + "one two three four"
    result = run_tokenmill("generate", SMOL, prompt, "--temperature", 0, "--stop", " eight")
    assert (result.returncode, result.stdout) == (0, " five six seven\n")


def test_generate_reads_standard_input_and_reports_json(tiny_model):
    result = run_tokenmill("generate", tiny_model, "-", "--json", "--max-tokens", 3, "--seed", 1, stdin="one two")
    reply = json.loads(result.stdout)
    assert (reply["model"], reply["finish_reason"], len(reply["token_ids"])) == ("tiny", "length", 3)
    assert (reply["usage"]["prompt_tokens"], reply["timings"]["predicted_n"]) == (2, 3)


def test_chat_remembers_until_cleared():
    lines = "My name is Zebulon.\nWhat is my name?\n/clear\nWhat is my name?\n/exit\nWhat is my name?\n"
    result = run_tokenmill("chat", SMOL, "--temperature", 0, "--max-tokens", 12, stdin=lines)
    _, remembered, forgotten = result.stdout.splitlines()
    assert "Zebulon" in remembered
    assert "Zebulon" not in forgotten


def test_chat_says_when_it_drops_old_turns_and_refuses_what_cannot_fit(tiny_model):
    lines = "Hello there\n" * 6 + "word " * 200
    result = run_tokenmill("chat", tiny_model, "--max-context", 100, "--max-tokens", 8, "--seed", 1, stdin=lines)
    assert "To fit the context of 100 tokens, the 2 oldest messages were dropped." in result.stderr
    assert result.stderr.count("cut off at --max-tokens") == 6
    assert (result.returncode, result.stderr.count("Error: ")) == (1, 1)


def heed_ctrl_c():
    """A shell's background job ignores it, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_in_a_terminal_ctrl_c_stops_the_answer_and_ctrl_d_leaves(tmp_path):
    model = write_tiny_llama(tmp_path, max_position_embeddings=2**17)
    keyboard, line = pty.openpty()
    # Opening the terminal in a new session makes it the one whose Ctrl-C sends a signal.
    command = [
        "sh",
        "-c",
        'exec "$@" <"$0" >"$0" 2>&1',
        os.ttyname(line),
        *TOKENMILL,
        "chat",
        model,
        "--temperature",
        "0",
    ]
    process = subprocess.Popen(
        command, env=environment({"TERM": "dumb"}), start_new_session=True, preexec_fn=heed_ctrl_c
    )

    def type_and_wait(keys, done):
        os.write(keyboard, keys)
        screen = b""
        while not done(screen):
            assert select.select([keyboard], [], [], PATIENCE_S)[0], screen
            screen += os.read(keyboard, 65536)
        assert b"Traceback" not in screen

    try:
        type_and_wait(b"", lambda screen: screen.endswith(b"\n> "))
        for _ in range(2):
            type_and_wait(b"Hi\n", lambda screen: len(screen) > 100)
            type_and_wait(b"\x03", lambda screen: screen.endswith(b"\n> "))
        os.write(keyboard, b"\x04")
        assert process.wait(PATIENCE_S) == 0
    finally:
        process.kill()
        os.close(keyboard)
        os.close(line)
