import pytest

from tokenmill.bench.settings import BenchSettings, parse_extra_body, parse_rates, parse_seconds, parse_users
from tokenmill.errors import SettingsError


def test_lists_and_times_as_people_type_them():
    assert parse_users("8, 1,2,2,") == (1, 2, 8)
    assert parse_rates(".5,2") == (0.5, 2)
    assert [parse_seconds(text, "--x") for text in ("90", "1.5 S", "250ms", "5m")] == [90, 1.5, 0.25, 300]


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (parse_users, ["", "0", "1.5", "a", "nan", "1e9"]),
        (parse_rates, ["-1", "inf"]),
        (lambda text: parse_seconds(text, "--duration"), ["", "-1", "1 week"]),
        (parse_extra_body, ["[]", "{a: 1}", '{"a": NaN}', '{"a": 1e999}', '{"n": 2}', '{"stream": false}']),
    ],
)
def test_wrong_values_name_their_flag(parse, texts):
    for text in texts:
        with pytest.raises(SettingsError, match=r"^--"):
            parse(text)


def test_every_clash_of_flags_is_told_at_once():
    with pytest.raises(SettingsError, match=r"--users or --rate.*--requests or --duration"):
        BenchSettings(url="a", users=(1,), rates=(1.0,), requests=1, duration_s=1)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"speeds": (2,)}, "--speed needs --trace"),
        ({"trace": "a", "speeds": (2,), "users": (1,)}, "neither --users nor --rate"),
        ({"trace": "a", "turns": 2}, "its own prompts"),
        ({"trace": "a", "think_time_s": 1}, "its own times"),
        ({"turns": 2, "rates": (1,)}, "does not go with --rate"),
        ({"too_long": "cut"}, "need --trace"),
    ],
)
def test_flags_that_a_trace_or_a_conversation_would_ignore_are_refused(given, words):
    with pytest.raises(SettingsError, match=words):
        BenchSettings(url="a", **given)
