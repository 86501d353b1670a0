"""The history that 416c5d9 wrote, and what that release's own server said about it."""

import json
import shutil
from pathlib import Path

from support.server import running_server

HERE = Path(__file__).parent


def as_far_as(found, released):
    """Leaves out the keys that later releases have added."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {key: as_far_as(found[key], released[key]) for key in found if key in released}
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return list(map(as_far_as, found, released))
    return found


def test_format_2_gives_the_same_figures_and_takes_new_records(tiny_model, tmp_path):
    shutil.copyfile(HERE / "history-version-2.sqlite3", tmp_path / "history.sqlite3")
    with running_server(f"smol={tiny_model}", "--data-dir", tmp_path, "--retention-days", 3650) as server:
        assert server.post("/v1/completions", {"prompt": "Hi", "max_tokens": 1}).status_code == 200
        for path, released in json.loads((HERE / "history-version-2.json").read_text()).items():
            assert as_far_as(server.get(path).json(), released) == released, path
        assert server.get("/stats").json()["history"]["problem"] is None
