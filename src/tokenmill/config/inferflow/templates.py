"""Reads a model's prompt templates, which are written in place or named in `[prompt_templates]`."""

import re

from tokenmill.config.inferflow.problems import suggestion
from tokenmill.config.inferflow.values import Document, Values
from tokenmill.errors import quoted

_SECTION_PREFIX = "prompt_template."
_QUERY = re.compile(r"\{_?(query|question)\}")
_BARE_NEWLINE = re.compile(r"(?<!\{)\\n")


def read_named_templates(document: Document) -> dict[str, str]:
    if "prompt_templates" not in document.ini.sections:
        return {}
    index = document.values("prompt_templates")
    templates = {}
    for key in index.numbered("prompt_template"):
        name = index.text(key)
        if f"{_SECTION_PREFIX}{name}".lower() not in document.ini.sections:
            index.error(key, f"there is no section {quoted(f'[{_SECTION_PREFIX}{name}]')}.")
        elif name.lower() not in templates:
            templates[name.lower()] = _read_lines(document.values(_SECTION_PREFIX + name))
    return templates


def read_decoder_template(model: Values, named: dict[str, str]) -> str | None:
    key = "prompt_template" if "prompt_template" in model else "decoder_input_template"
    template = model.text(key)
    if template and "{" not in template:
        if template.lower() not in named:
            problem = f"[prompt_templates] lists no {quoted(template)}, so the checkpoint's own template is used."
            model.warn(key, problem + suggestion(template, named))
        template = named.get(template.lower(), "")
    if _BARE_NEWLINE.search(template):
        model.warn(key, r"\n is a backslash and an n, as in Inferflow. Write {\n} for a new line.")
    return template or None


def _read_lines(section: Values) -> str:
    template = "\n".join(map(section.text, section.numbered("line")))
    if not _QUERY.search(template):
        section.error("line_count", "one of the lines must contain {query} or {_query}.")
    return template
