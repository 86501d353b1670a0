import io

import pytest

from tokenmill.cli.generate import _read_prompt
from tokenmill.config.encodings import decode, decode_lines

RUSSIAN = "Привет, как дела у вас сегодня?\n"


@pytest.mark.parametrize("text", ["Le café est fermé à Noël.", RUSSIAN, "重さは５キロです。"])
def test_a_stray_byte_does_not_garble_the_rest_of_utf_8(text):
    decoded = decode(b"caf\xe9 " + text.encode())
    assert decoded.text == f"caf\ufffd {text}"
    assert "guessed to be utf-8" in decoded.warning


def test_utf_16_without_a_mark_can_be_named():
    assert decode(RUSSIAN.encode("utf-16-le"), "utf-16-le") == (RUSSIAN, None)
    assert decode(RUSSIAN.encode(), "utf-16-le") == (RUSSIAN, None)


@pytest.mark.parametrize(
    ("real", "given", "is_guessed"),
    [("utf-8-sig", None, False), ("utf-16", "cp1251", False), ("cp866", "cp866", False), ("cp1251", None, True)],
)
def test_lines_are_decoded_as_files_are(real, given, is_guessed):
    lines = list(decode_lines(io.BytesIO((RUSSIAN * 2).encode(real)), given))
    assert [(line.text, bool(line.warning)) for line in lines] == [(RUSSIAN, is_guessed)] * 2


def test_generate_names_its_guess_for_standard_input(monkeypatch, capsys):
    for given, is_guessed in ((None, True), ("cp1251", False)):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(RUSSIAN.encode("cp1251"))))
        assert _read_prompt("-", given) == RUSSIAN
        assert ("guessed to be cp1251" in capsys.readouterr().err) == is_guessed
