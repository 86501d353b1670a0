"""The dialect, its values and its macros."""

import codecs
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.config.inferflow import load_inference_ini, load_perplexity_ini, load_service_ini
from tokenmill.config.inferflow.keys import KNOWN_KEYS
from tokenmill.errors import SettingsError

HEAD = "[transformer_engine]\nmodels = a\n[model.a]\nmodel_dir = .\n"  # a test's own lines start at line 5


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "service.ini"
        path.write_bytes(content if isinstance(content, bytes) else (HEAD + content).encode())
        return load_service_ini(path)

    return load


def template_of(ini):
    return ini.settings.models[0].decoder_template


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(load, mark, encoding, newline):
    text = (HEAD + "prompt_template = 问：{query}\u2028答：\n").replace("\n", newline)
    ini = load(mark + text.encode(encoding))
    assert (template_of(ini), ini.warnings) == ("问：{query}\u2028答：", [])


def test_a_legacy_code_page_is_refused_only_in_a_value(load):
    assert template_of(load((HEAD + "; 注释\nprompt_template = {query}").encode("gbk"))) == "{query}"
    with pytest.raises(SettingsError, match=r"ini:5: \[model.a\] prompt_template: .*UTF-8"):
        load((HEAD + "prompt_template = 问{query}").encode("gbk"))


def test_there_are_no_inline_comments_and_the_first_equals_sign_splits(load):
    ini = load("  ; one\n\t# two\n  PROMPT_Template={#5} a=b ; {query} # c  \n")
    assert template_of(ini) == "{#5} a=b ; {query} # c"


def test_the_last_key_and_the_last_section_with_keys_win(load):
    ini = load("max_context_len = 50\n[MODEL.A] text\nmodel_dir=.\nprompt_template={x}\nprompt_template={y}\n[model.a]")
    assert (template_of(ini), ini.settings.models[0].max_context) == ("{y}", None)
    assert "replaces the whole section of that name on line 3" in ini.warnings[0]


@pytest.mark.parametrize(
    ("text", "value", "warns"),
    [
        ("2000*2000", 4_000_000, False),
        ("2 * 3*4", 24, False),
        ("4e6", 4_000_000, False),
        ("", 0, False),
        ("7 ; few", 7, True),
    ],
)
def test_numbers(load, text, value, warns):
    ini = load(f"tensor_quant_threshold = {text}")
    assert (ini.settings.models[0].quant_threshold, bool(ini.warnings)) == (value, warns)


@pytest.mark.parametrize(
    "text", ["many", "-1", "4,000,000", "4 000", "4.000.000", "1e999", "0*1e999", "nan", "9" * 5000]
)
def test_numbers_that_would_be_misread_are_errors(load, text):
    with pytest.raises(
        SettingsError, match=r"ini:5: \[model.a\] tensor_quant_threshold: must be a whole number from 0"
    ):
        load(f"tensor_quant_threshold = {text}")


@pytest.mark.parametrize(
    ("text", "value", "warns"),
    [
        ("TRUE", True, False),
        ("yes", True, False),
        ("-2", True, False),
        ("00", False, False),
        ("", False, False),
        ("on", False, True),
    ],
)
def test_booleans(load, text, value, warns):
    ini = load(f"be_host_embeddings = {text}")
    assert (ini.placements["a"].host_embeddings, bool(ini.warnings)) == (value, warns)


def test_macros(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/somebody")
    ini = load(
        "mine = $(Model_Name)+${own/key}\n"
        "prompt_template = {query} ${mine} ${config_dir} ${DataHomeDir} ${RunName} ${global_model_dir} ${HOME}\n"
        "[own]\nkey = ${other}\nother = x\n[main]\nglobal_model_dir = ${data_root_dir}m/\n"
        "[app_env.base]\ndata_root_dir = absent/..//data\nrun_name = ${app_name}-1\n"
    )
    assert template_of(ini) == f"{{query}} a+x {tmp_path}/ {tmp_path}/data/ inferflow_service-1 {tmp_path}/data/m/ HOME"
    (warning,) = ini.warnings
    assert "there is no macro 'HOME'" in warning


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "prompt_template = ${x}\nx = ${y}\ny = ${x}",
            r"ini:6: .*cycle: \[model.a\] x -> \[model.a\] y -> \[model.a\] x",
        ),
        ("prompt_template = ${global_model_dir}\n[main]\nglobal_model_dir = ${global_model_dir}", "cycle"),
        ("[app_env.base]\ndata_root_dir = ${data_root_dir}/x", "cycle"),
        ("prompt_template = ${k0}\n" + "".join(f"k{i} = ${{k{i + 1}}}\n" for i in range(2000)), "nested more than"),
        (
            "prompt_template = ${k0}\n" + "".join(f"k{i} = ${{k{i + 1}}}${{k{i + 1}}}\n" for i in range(40)),
            "expand to more",
        ),
    ],
    ids=["cycle", "global_model_dir", "data_root_dir", "deep", "doubling"],
)
def test_runaway_macros_are_errors(load, lines, message):
    with pytest.raises(SettingsError, match=message):
        load(lines)


def test_all_errors_come_at_once_with_file_line_key_and_accepted_values(load, tmp_path):
    with pytest.raises(SettingsError) as caught:
        load("host_weight_data_type = Q7\nnonsense\ndecoding_strategy = beam\n[main]\nhttp_port = 70000\n[open")
    path = tmp_path / "service.ini"
    starts = [
        f"{path}:5: [model.a] host_weight_data_type: must be one of auto, F32, F16, BF16, Q8, Q6, Q5, Q4, Q3H, Q3, Q2,",
        f"{path}:6: expected 'key = value'",
        f"{path}:7: [model.a] decoding_strategy: The strategy must be one of greedy, top_k,",
        f"{path}:9: [main] http_port: must be a whole number from 0 to 65535",
        f"{path}:10: the section name",
    ]
    assert [line[: len(start)] for line, start in zip(str(caught.value).split("\n"), starts, strict=True)] == starts


@pytest.mark.parametrize(
    ("lines", "hint"),
    [
        ("max_contex_len = 99", "Did you mean max_context_len?"),
        ("[model.unused]\nhost_weight_data_type.attn_q = Q4", "Did you mean host_weight_data_type.attn_wq?"),
        ("cpu_threads = 2", "It belongs in [transformer_engine]."),
        ("[modle.b]\nmodel_dir = .", "Did you mean model.b?"),
        ('decoding_strategy = {"name": "top_p", "topp": 0.5}', "Did you mean top_p?"),
    ],
)
def test_misspellings_are_warnings_that_name_the_nearest(load, lines, hint):
    (warning,) = load(lines).warnings
    assert warning.endswith(hint)


def test_unreadable_and_oversized_files(load, tmp_path):
    with pytest.raises(SettingsError, match=r"Cannot read .*absent\.ini: No such file"):
        load_service_ini(tmp_path / "absent.ini")
    with pytest.raises(SettingsError, match="larger than 4 MiB"):
        load(";" * 2**22)


FRAGMENTS = [
    *"${}()/\\;,&|*.=[]-0 1\0",
    "a",
    "${",
    "${a}",
    "${model_dir}",
    "{query}",
    "Q4",
    "1e9",
    '{"name":',
    '"fsd"',
    "x" * 300,
]
VALUES = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=6).map("".join)
VALID = {
    "main": {"query_list": "query_list.a", "test_data_file": "a"},
    "transformer_engine": {"models": "a"},
    "model.": {"model_dir": "."},
    "query_list.": {"query_count": "1", "query1": "a"},
    "prompt_templates": {"prompt_template_count": "1", "prompt_template1": "a"},
    "prompt_template.": {"line_count": "1", "line1": "{query}"},
    "app_env.logging": {"enable_logging": "1", "log_dir": "a"},
}


@settings(max_examples=150)
@given(
    changes=st.dictionaries(st.sampled_from([(s, k) for s in KNOWN_KEYS for k in KNOWN_KEYS[s]]), VALUES, max_size=8),
    tail=st.binary(max_size=8),
)
def test_any_file_gives_settings_or_a_settings_error(tmp_path_factory, changes, tail):
    lines = []
    for kind in KNOWN_KEYS:
        entries = VALID.get(kind, {}) | {key: value for (section, key), value in changes.items() if section == kind}
        lines += [f"[{kind}{'a' * kind.endswith('.')}]", *(f"{key}={value}" for key, value in entries.items())]
    path = tmp_path_factory.getbasetemp() / "fuzz.ini"
    path.write_bytes("\n".join(lines).encode() + b"\n;" + tail)
    for loader in (load_service_ini, load_inference_ini, load_perplexity_ini):
        with suppress(SettingsError):
            assert loader(path).settings.models[0].source
