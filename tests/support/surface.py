"""Lists what programs can rely on, one fact a line: flags, routes, fields, reply keys, metrics and Python signatures.

To record a release, install it and run `python -m support.surface > released/surface-COMMIT.txt` in `tests/`.
"""

import dataclasses
import inspect
import json
import sys
import tempfile
import typing
from pathlib import Path
from unittest.mock import patch

import typer
from prometheus_client.parser import text_string_to_metric_families

import tokenmill
from support.calling import CLOCK
from support.encoders import BERT, MINILM, RERANKER
from support.models import write_tiny_llama
from support.server import run_tokenmill, running_server, wait_for
from tokenmill.cli import programs

HELLO = [{"role": "user", "content": "Hi"}]
CHAT = {"messages": HELLO, "max_tokens": 2, "temperature": 0}
COMPLETION = {"prompt": "Hi you", "max_tokens": 2, "temperature": 0}
RESPONSE = {"input": "Hi", "max_output_tokens": 2, "temperature": 0}
MUST_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
EXAMPLES = [
    ("PUT", "/v1/documents/leave", {"text": "Hi, take some leave.", "metadata": {"year": 1}}),
    ("POST", "/v1/chat/completions", {**CHAT, "logprobs": True, "top_logprobs": 1, "return_logits": True}),
    ("POST", "/v1/chat/completions", {**CHAT, **STREAM}),
    ("POST", "/v1/chat/completions", {"messages": HELLO, "tools": [CLOCK], **MUST_CALL}),
    ("POST", "/v1/chat/completions", {"messages": HELLO, "tools": [CLOCK], **MUST_CALL, **STREAM}),
    ("POST", "/v1/chat/completions", {**CHAT, "model": "tiny+documents"}),
    ("POST", "/v1/chat/completions", {**CHAT, "model": "absent"}),
    ("POST", "/v1/completions", {**COMPLETION, "echo": True, "logprobs": 1}),
    ("POST", "/v1/completions", {**COMPLETION, **STREAM}),
    ("POST", "/v1/responses", {**RESPONSE, "top_logprobs": 1}),
    ("POST", "/v1/responses", {**RESPONSE, "stream": True}),
    ("POST", "/v1/responses", {"input": "Hi", "tools": [{"type": "function", "name": "get"}], **MUST_CALL}),
    ("POST", "/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    ("POST", "/detokenize", {"tokens": [5]}),
    ("POST", "/v1/embeddings", {"input": "Hi"}),
    ("POST", "/v1/rerank", {"query": "Hi", "documents": ["a"]}),
    ("POST", "/v2/rerank", {"query": "Hi", "documents": ["a"]}),
    ("POST", "/v1/fill-mask", {"input": "Hi [MASK]."}),
    ("POST", "/v1/search", {"query": "Hi"}),
    ("POST", "/generate", {"content": "Hi", "max_tokens": 2}),
    ("POST", "/generate", {"content": "Hi", "max_tokens": 2, "stream": True}),
    ("POST", "/chat/completions", {**CHAT, "stream": False}),
    ("POST", "/process_query", {"text": "Hi", "max_output_len": 2, "is_streaming_mode": False}),
    ("POST", "/process_query", {"text": "Hi", "max_output_len": 2}),
    ("POST", "/process_query", {"text": ""}),
    *(("GET", path, None) for path in ("/v1/models", "/v1/models/tiny", "/tokenizer_info", "/get_stat", "/health")),
    *(("GET", path, None) for path in ("/v1/documents", "/v1/documents/leave")),
    ("DELETE", "/v1/documents/leave", None),
]
# The keys of these objects are data, such as tokens or the names of ops.
KEYED_BY_DATA = ("top_logprobs[]", "step_tokens_total", "op_seconds_total", "models", "metadata", "samplers")


def python_facts():
    for name in tokenmill.__all__:
        exported = getattr(tokenmill, name)
        yield from (f"python {name} is a {base.__name__}" for base in exported.__mro__ if _is_public(base))
        if dataclasses.is_dataclass(exported):
            yield from (f"python {name}.{field.name}" for field in dataclasses.fields(exported))
        for attribute, member in inspect.getmembers(exported, _is_ours):
            if attribute.endswith("__") == attribute.startswith("_"):
                yield f"python {name}.{attribute}"
                if inspect.isfunction(member):
                    yield from _signature_facts(f"python {name}.{attribute}", member)


def _is_public(kind):
    return kind.__name__ in tokenmill.__all__ or kind.__module__ == "builtins"


def _is_ours(member):
    function = member.fget if isinstance(member, property) else member
    return inspect.isfunction(function) and function.__module__.startswith("tokenmill")


def _signature_facts(subject, function):
    parameters = list(inspect.signature(function).parameters.values())
    named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    yield f"{subject} needs only ({', '.join(each.name for each in named if each.default is each.empty)})"
    for position, each in enumerate(named):
        yield f"{subject} takes {each.name}" + ("" if each.default is each.empty else f" = {each.default!r}")
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{subject} takes {each.name} at {position}"
    for each in parameters[len(named) :]:
        for options in typing.get_args(each.annotation):
            yield from (f"{subject} takes {option}" for option in options.__annotations__)


def command_facts():
    for run in (programs.run_tokenmill, programs.run_inferflow_service):
        with patch.object(typer.Typer, "__call__", autospec=True) as called, patch.object(sys, "argv", ["program"]):
            run()
        yield from _facts_of_command(called.call_args.kwargs["prog_name"], typer.main.get_command(*called.call_args[0]))


def _facts_of_command(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    needed = [f"argument {place}" for place, each in enumerate(arguments) if each.required]
    yield f"command {name} needs only ({', '.join(needed + [each.opts[0] for each in options if each.required])})"
    yield from (f"command {name} takes argument {place}" for place in range(len(arguments)))
    for option in options:
        for spelling in (*option.opts, *option.secondary_opts):
            yield f"command {name} takes {spelling}{'' if option.is_flag else ' VALUE'}"
        if option.envvar:
            yield f"command {name} reads {option.envvar}"
    for subcommand, each in getattr(command, "commands", {}).items():
        yield from _facts_of_command(f"{name} {subcommand}", each)


def output_facts(model):
    """Lists the keys that commands print with --json."""
    for command, *rest in (("plan",), ("generate", "Hi", "--max-tokens", 2)):
        printed = run_tokenmill(command, model, *rest, "--json").stdout
        yield from _keys(f"output {command} ", json.loads(printed))


def http_facts(model):
    with running_server(f"tiny={model}", MINILM, RERANKER, BERT, "--max-context", 512, "--allow-logits") as server:
        yield from _request_facts(server.get("/openapi.json").json())
        for method, path, body in EXAMPLES:
            reply = server.request(method, path, json=body)
            for document in _documents_in(reply):
                yield from _keys(f"reply {method} {path} {reply.status_code} ", document)
        for _ in range(5):  # so that the diagnosis has a finding, however fast the machine is
            server.post("/v1/completions", COMPLETION | {"temperature": -1})
        wait_for(lambda: server.get("/stats").json()["steps"], "the first sample")
        request_id = server.post("/v1/completions", COMPLETION).json()["id"]
        wait_for(lambda: server.get(f"/stats/requests/{request_id}").is_success, "the record")
        for path in ("/stats", "/stats/series", "/stats/requests", "/stats/requests/{id}"):
            yield from _keys(f"reply GET {path} 200 ", server.get(path.format(id=request_id)).json())
        for family in text_string_to_metric_families(server.get("/metrics").text):
            yield f"metric {family.name} is a {family.type}"
            yield from (f"metric {family.name} has {label}" for sample in family.samples for label in sample.labels)


def _request_facts(document):
    def fields(schema):
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        alternatives = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
        return [*schema.get("properties", ()), *(name for each in alternatives for name in fields(each))]

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}")
            yield from (f"{route} takes ?{each['name']}" for each in operation.get("parameters", ()))
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from (f"{route} takes {name}" for name in fields(content.get("schema", {})))


def _documents_in(reply):
    """A stream has several, each on a line of its own."""
    lines = (line.removeprefix("data: ") for line in reply.text.split("\n"))
    return [json.loads(line) for line in lines if line.startswith("{")]


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            name = "*" if path.endswith(KEYED_BY_DATA) or path.endswith("op_seconds_total.*") else key
            yield (inner := f"{path}{'' if path.endswith(' ') else '.'}{name}")
            yield from _keys(inner, item)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tiny = write_tiny_llama(Path(folder) / "tiny")
        print(*sorted({*python_facts(), *command_facts(), *output_facts(tiny), *http_facts(tiny)}), sep="\n")
