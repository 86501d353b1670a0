"""The names that `tokenmill` exports are public for ever, so none may come, go or stay undocumented by accident."""

import re

import tokenmill

PUBLIC = {
    *("LLM", "Completion", "ToolCall", "RankedDocument", "MaskCandidate"),
    *("DocumentStore", "Document", "Ingested", "Hit", "Answer", "Passage"),
    *("TokenmillError", "SettingsError", "ModelError", "RequestError", "InvalidRequestError"),
}


def test_each_public_name_can_be_found_and_imported():
    assert set(dir(tokenmill)) == {*PUBLIC, "__version__"}
    assert {getattr(tokenmill, name).__name__ for name in tokenmill.__all__} == PUBLIC


def test_the_manual_names_each(pytestconfig):
    manual = "".join(page.read_text() for page in (pytestconfig.rootpath / "docs").rglob("*.md"))
    assert not PUBLIC - set(re.findall(r"`(\w+)", manual))
