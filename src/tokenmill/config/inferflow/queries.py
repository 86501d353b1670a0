"""Reads the query list of `llm_inference.ini`."""

import json

from tokenmill.config.inferflow.problems import suggestion
from tokenmill.config.inferflow.values import Document
from tokenmill.errors import quoted
from tokenmill.types.query import Query

_ESCAPES = {r"{\n}": "\n", r"{\r}": "\r", r"{\t}": "\t"}


def read_queries(document: Document) -> list[Query]:
    main = document.values("main")
    name = main.required("query_list", "the name of the section that holds the queries")
    if name.lower() not in document.ini.sections:
        if name:
            hint = suggestion(name, document.ini.sections)
            main.error("query_list", f"there is no section {quoted(f'[{name}]')}.{hint}")
        return []
    section = document.values(name)
    keys = section.numbered("query")
    for key in keys:
        section.required(key, "a text, or a JSON object with text or res_prefix")
    return [section.parsed(key, _parse_query, Query()) for key in keys]


def _parse_query(text: str) -> Query:
    if not text.startswith("{") or text.startswith(tuple(_ESCAPES)):
        for escape, character in _ESCAPES.items():
            text = text.replace(escape, character)
        return Query(text=text)
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a query that starts with {{ must be valid JSON: {error}.") from None
    return Query.from_fields(given)
