import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.bench.workload.files import read_prompts
from tokenmill.errors import SettingsError

PROMPTS = ["Café, or tea?", 'Say "hi"; twice']
QUESTION = {"role": "user", "content": "Why?"}


@pytest.fixture
def read(tmp_path):
    def read(name, content, field=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(tmp_path / name, field)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, line_end):
    assert read("a.txt", line_end.join([PROMPTS[0], " ", PROMPTS[1], ""]).encode(encoding)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,prompt\n1,"Café, or tea?"\n2,"Say ""hi""; twice"'),
        ("a.csv", 'sep=;\nMy prompts;\n;\nID; Prompt \n1;Café, or tea?\n;\n2;"Say ""hi""; twice"\n'),
        ("a.csv", 'Questions\n\nprompt\nCafé, or tea?\nSay "hi"; twice\n'),
        ("a.TSV", 'text\tid\nCafé, or tea?\t1\nSay "hi"; twice\t2\n'),
        ("a.jsonl", "\n\n".join(json.dumps({"id": 1, "Prompt": prompt}) for prompt in PROMPTS)),
        ("a.jsonl", "\n".join(json.dumps(prompt) for prompt in PROMPTS)),
        ("no-suffix", "\n".join(json.dumps({"body": {"prompt": prompt}}, indent=2) for prompt in PROMPTS)),
        ("a.json", json.dumps(PROMPTS)),
        ("a.json", json.dumps({"prompts": [{"instruction": prompt, "input": ""} for prompt in PROMPTS]})),
    ],
)
def test_dialects(read, name, content):
    assert read(name, content) == PROMPTS


def test_a_guessed_encoding_is_told_and_can_be_overruled(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("Привет, как у тебя дела сегодня?".encode("cp1251"))
    told = []
    assert read_prompts(path, warn=told.append) == ["Привет, как у тебя дела сегодня?"]
    assert read_prompts(path, encoding="cp1252", warn=told.append)[0].startswith("Ïðèâåò")
    assert ["a.txt" in text and "--encoding" in text for text in told] == [True]


def test_conversations_end_with_the_question(read):
    system, reply = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "So."}
    line = json.dumps({"messages": [system, QUESTION, reply, QUESTION, reply]})
    assert read("a.jsonl", line) == [[system, QUESTION, reply, QUESTION]]
    assert read("a.jsonl", '[{"role": "User ", "content": "Why?"}]') == [[QUESTION]]
    turns = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}, {"from": "human", "value": "Oh"}]
    chats = [{"conversations": turns}, {"conversations": []}, {"conversations": turns[1:]}]
    assert read("sharegpt.json", json.dumps(chats)) == [[QUESTION], [{"role": "user", "content": "Oh"}]]


@pytest.mark.parametrize("field", [None, "prompt"])
def test_a_null_is_an_empty_prompt(read, field):
    assert read("a.jsonl", '{"prompt": null}\n{"messages": null, "prompt": "a"}', field) == ["a"]


def test_an_instruction_comes_with_its_input(read):
    alpaca = '{"instruction": "Translate.", "input": "Bonjour", "output": "Hello"}'
    assert read("a.jsonl", alpaca) == ["Translate.\n\nBonjour"]
    assert read("a.jsonl", alpaca, "instruction") == ["Translate."]


def test_a_named_field_wins(read):
    assert read("a.csv", "prompt,Frage\na,b\n", "frage") == ["b"]
    assert read("a.jsonl", '{"prompt": "a", "q": "b"}', "q") == ["b"]


@given(st.lists(st.text('ab,;|\t"\n é', min_size=1).map(lambda text: f"x{text}x"), min_size=1), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_saves_comes_back(tmp_path_factory, prompts, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("n", "prompt"), *enumerate(prompts)])
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_bytes(text.getvalue().encode())
    assert read_prompts(path) == prompts


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", " \n", "no prompts"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x06\x00" + b"abcdefgh" * 9, "is not text"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b}\n{"prompt": "c"}', "line 2"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"ask": "b"}', "at line 3, only 'ask'. Set --prompt-field"),
        ("a.jsonl", '{"prompt": 7}', "neither text nor"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "role 'usr' at line 1"),
        ("a.json", "[" * 100_000, "nests too deeply"),
        ("a.csv", "a,b\n1,2\n", "no column"),
        ("a.csv", "id,prompt\n1,one, two\n", "more cells at line 2"),
        ("a.csv", 'id,prompt\n1,fine\n2,"open\n3,lost\n', "opens a quote at line 3"),
        ("a.csv", 'id,prompt\n1,"open\n2,"swallowed"\n', "at line 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_file_is_named_with_the_place(read, name, content, words):
    with pytest.raises(SettingsError, match=f"{name}.*{words}"):
        read(name, content)
