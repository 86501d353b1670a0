"""A program written against a release keeps working, so every fact in a release's file must still hold."""

from pathlib import Path

import pytest

from support import surface

RELEASES = sorted(Path(__file__).parent.glob("surface-*.txt"))

# These calls work as before. On x86, "auto" means Q16, which test_q16_attention.py holds to the accuracy of F16.
NEW_DEFAULTS = {
    "python LLM.__init__ takes kv_cache = 'F16'": "python LLM.__init__ takes kv_cache = 'auto'",
    "python LLM.__init__ takes host_kv_cache = 'F16'": "python LLM.__init__ takes host_kv_cache = 'auto'",
}


def broken_promises(facts, *kinds):
    promised = {line for release in RELEASES for line in release.read_text().splitlines() if line.startswith(kinds)}
    assert promised
    return sorted({NEW_DEFAULTS.get(line, line) for line in promised} - set(facts))


def test_python_names_and_signatures():
    assert broken_promises(surface.python_facts(), "python") == []


def test_commands_flags_and_variables():
    assert broken_promises(surface.command_facts(), "command") == []


def test_what_commands_print_as_json(tiny_model):
    assert broken_promises(surface.output_facts(tiny_model), "output") == []


def test_routes_fields_reply_keys_and_metrics(tiny_model):
    assert broken_promises(surface.http_facts(tiny_model), "route", "reply", "metric") == []


@pytest.mark.parametrize("changed", [lambda self, text, add_special_tokens: [], lambda self, prompt: []])
def test_a_changed_signature_is_noticed(monkeypatch, changed):
    monkeypatch.setattr(changed, "__module__", "tokenmill")
    monkeypatch.setattr("tokenmill.LLM.tokenize", changed)
    assert "python LLM.tokenize needs only (self, text)" in broken_promises(surface.python_facts(), "python")
