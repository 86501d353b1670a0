import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.config.devices import format_groups, parse_devices
from tokenmill.errors import SettingsError


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("auto", ""),
        (" CPU ", "cpu"),
        ("0", "cuda:0"),
        ("0;1", "cuda:0;cuda:1"),
        ("0&0", "cuda:0&cuda:0"),
        ("0 | 1, 2 | cuda:3;", "cuda:0&cuda:1;cuda:2&cuda:3"),
        ("cpu:0&CPU:1", "cpu:0&cpu:1"),
    ],
)
def test_what_a_text_means(text, meaning):
    assert format_groups(parse_devices(text)) == meaning


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *((text, "must be auto, cpu") for text in ("", ";", "0&", "gpu", "-1", "0 1", "cpu&cpu", "cpu:", "9" * 5000)),
        ("0&1;2", "equal size"),
        ("cpu:0;0", "--cpu-layers"),
        ("cpu:0&cpu:0", "its own number"),
        (";".join(map(str, range(65))), "at most 64"),
    ],
    ids=lambda text: text[:20],
)
def test_faults_are_named(text, reason):
    with pytest.raises(SettingsError, match=f"^--devices .*{reason}") as refusal:
        parse_devices(text)
    assert len(str(refusal.value)) < 300


@given(st.lists(st.sampled_from([*"01;&|, :x", "cpu", "cuda", "cpu:", "\N{ARABIC-INDIC DIGIT ONE}"])).map("".join))
def test_a_text_is_refused_or_means_the_same_when_written_again(text):
    try:
        groups = parse_devices(text)
    except SettingsError:
        return
    assert parse_devices(format_groups(groups)) == groups
