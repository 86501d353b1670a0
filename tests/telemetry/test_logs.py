import errno
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.server import PATIENCE_S
from support.telemetry import finished_request
from tokenmill.config.settings import ServerSettings
from tokenmill.errors import SettingsError
from tokenmill.telemetry import logs
from tokenmill.telemetry.documents import request_document

PAIR = re.compile(r' (\w+)=("(?:[^"\\]|\\.)*"|\S+)')


def event(message="request", **attributes):
    return logging.makeLogRecord({"msg": message, "levelname": "INFO", **attributes})


def run_logging(code, settings="", **streams):
    setup = (
        "import logging, pathlib; from tokenmill.config.settings import ServerSettings; "
        f"from tokenmill.telemetry import logs; logs.configure_logging(ServerSettings({settings}))\n"
    )
    return subprocess.Popen([sys.executable, "-c", setup + code], text=True, **streams)


@given(st.text(st.characters()))
@example('a" outcome=internal\n2030-01-01T00:00:00.000Z INFO request id=forged')
@example("\u2028\x85\x1b[2J\r\ud800")
def test_a_name_can_forge_neither_a_line_nor_a_field(name):
    document = request_document(finished_request(model_name=name))
    text = logs.TextFormatter().format(event(fields=document))
    assert text.isprintable()
    pairs = PAIR.findall(text)
    assert [key for key, _ in pairs] == [key for key, value in document.items() if value is not None]
    written = dict(pairs)["model_name"]
    assert json.dumps(json.loads(written) if written.startswith('"') else written) == json.dumps(name)

    line = logs.JsonFormatter().format(event(fields=document))
    assert line.isprintable()
    assert json.loads(line).items() >= json.loads(json.dumps(document)).items()


def test_any_event_can_name_its_model():
    step = event("step 1", model_name="mill")
    assert logs.TextFormatter().format(step).endswith("step 1 model_name=mill")
    assert json.loads(logs.JsonFormatter().format(step))["model_name"] == "mill"


def test_text_in_a_message_or_a_traceback_never_starts_a_line():
    error = ValueError("bad\nforged\rforged")
    first, *rest = logs.TextFormatter().format(event("a\nforged", exc_info=(ValueError, error, None))).splitlines()
    assert first.endswith(r"INFO a\nforged")
    assert rest == ["    ValueError: bad", r"    forged\rforged"]


def test_lines_dropped_behind_a_blocked_reader_are_counted(monkeypatch):
    monkeypatch.setattr(logs, "MAX_WAITING_LINES", 5)
    released, lines = threading.Event(), []
    handler = logs.BackgroundHandler(lambda line: released.wait() and lines.append(line))
    for number in range(50):
        handler.emit(event(f"line {number}"))
    released.set()
    handler.close()
    written = sum(line.startswith("line") for line in lines)
    dropped = sum(int(line.split()[1]) for line in lines if line.startswith("Dropped"))
    assert written <= 6
    assert written + dropped == 50


def test_a_stderr_that_nobody_reads_blocks_neither_the_work_nor_the_exit():
    code = "for _ in range(2000): logging.getLogger('tokenmill.requests').info('x' * 1000)"
    with run_logging(code, stderr=subprocess.PIPE) as process:
        assert process.wait(PATIENCE_S) == 0


def test_the_log_file_rotates_and_is_complete_at_exit(tmp_path):
    path = tmp_path / "logs" / "server.log"
    settings = f"log_format='json', log_max_mib=0.002, log_backups=2, log_file=pathlib.Path({str(path)!r})"
    code = (
        f"logs.configure_logging(ServerSettings({settings}))\n"
        "for number in range(300): logging.getLogger('tokenmill.server').info('%d at 100%%', number)"
    )
    with run_logging(code, stderr=subprocess.PIPE) as process:
        assert process.communicate(timeout=PATIENCE_S)[1] == ""
    files = sorted(path.parent.iterdir(), reverse=True)
    assert [file.name for file in files] == ["server.log.2", "server.log.1", "server.log"]
    assert max(file.stat().st_size for file in files) <= 0.002 * 2**20
    lines = [line for file in files for line in file.read_text().splitlines()]
    assert len(lines) > 30
    assert [json.loads(line)["message"] for line in lines] == [f"{number} at 100%" for number in range(300)][
        -len(lines) :
    ]


def test_a_log_file_that_cannot_be_opened_is_refused(tmp_path):
    with pytest.raises(SettingsError, match=r"Cannot write the log to .*Is a directory"):
        logs.configure_logging(ServerSettings(log_file=tmp_path))


def test_a_log_on_a_full_disk_keeps_whole_lines_and_counts_the_rest(tmp_path):
    """A limit on the size of files stands in for the disk. It falls in the middle of the second line."""
    path = tmp_path / "server.log"
    code = (
        "import resource; limits = resource.getrlimit(resource.RLIMIT_FSIZE)\n"
        "handler = logging.getLogger().handlers[0]; write = handler._write\n"
        "def write_within_limit(line):\n"
        "    resource.setrlimit(resource.RLIMIT_FSIZE, limits if 'room' in line else (1500, limits[1])); write(line)\n"
        "handler._write = write_within_limit\n"
        "for message in ['x' * 1000] * 6 + ['room']: logging.getLogger('tokenmill').info(message)"
    )
    settings = f"log_format='json', log_file=pathlib.Path({str(path)!r})"
    with run_logging(code, settings, stderr=subprocess.PIPE) as process:
        (complaint,) = process.communicate(timeout=PATIENCE_S)[1].splitlines()
    assert json.loads(complaint)["message"].startswith("Cannot write the log: File too large")
    messages = [json.loads(line)["message"] for line in path.read_text().splitlines()]
    assert messages == ["x" * 1000, "Dropped 5 log lines: File too large.", "room"]


def test_a_log_file_that_is_deleted_or_had_no_room_at_first_is_made_anew(tmp_path, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "logs" / "server.log"
    with monkeypatch.context() as full:
        full.setattr(os, "mkdir", no_room)
        write = logs._file_writer(path, ServerSettings())
    for line in ("first", "second"):
        write(line)
        assert path.read_text() == f"{line}\n"
        shutil.rmtree(path.parent)
