"""Generates the OpenAPI 3.1 document from the models that validate requests and the types that write replies."""

import json
from collections.abc import Mapping, Sequence
from itertools import product

from pydantic import TypeAdapter
from starlette.routing import compile_path

from tokenmill import __version__
from tokenmill.server.dialect import refuse_as_openai
from tokenmill.server.failures import ErrorReply
from tokenmill.server.operation import STRING, Access, Operation, Schema
from tokenmill.server.replies import JSON

_WHO: dict[Access, str] = {
    "open": "Needs no key.",
    "key": "Needs a key if the server has an API key.",
    "reader": "Reading stored documents needs a key, or a local client if the server has no API key.",
    "admin": "Needs the strongest key that the server has, or a local client if it has none. "
    "A named key may change the collections that it may write.",
}
# These go by the name of the field. A fuzzer that starts from them gets past the checks that a schema cannot state.
_EXAMPLES = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    **dict.fromkeys(("prompt", "text"), "The capital of France is"),
    **dict.fromkeys(("content", "query"), "Where is Paris?"),
    "input": "Paris is the [MASK] of France.",
}


def document_json(operations_by_tag: Mapping[str, Sequence[Operation]]) -> str:
    schemas, components = _schemas([each for operations in operations_by_tag.values() for each in operations])
    paths: dict[str, Schema] = {}
    for tag, operations in operations_by_tag.items():
        for operation in operations:
            for pattern, method in product(operation.paths.split(), operation.methods.lower().split()):
                _, path, parameters = compile_path(pattern)
                described = {"tags": [tag], **_describe(operation, list(parameters), schemas)}
                if operation.body and method != "get":
                    described["requestBody"] = _request_body(operation, schemas[operation.body])
                paths.setdefault(path, {})[method] = described
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Tokenmill", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
    return json.dumps(document)


def _describe(operation: Operation, path_parameters: list[str], schemas: Mapping[object, Schema]) -> Schema:
    in_path = [{"name": name, "in": "path", "required": True, "schema": STRING} for name in path_parameters]
    in_query = [{"name": name, "in": "query", "schema": schema} for name, schema in operation.query.items()]
    content: Schema = {media_type: {} for media_type in operation.media_types}
    if operation.reply:
        content[JSON] = {"schema": schemas[operation.reply]}
    failure: Schema = {"description": "Failure"}
    if operation.refuse is refuse_as_openai:
        failure["content"] = {JSON: {"schema": schemas[ErrorReply]}}
    return {
        "summary": operation.summary,
        "description": _WHO[operation.access],
        "security": [] if operation.access == "open" else [{"key": []}, {}],
        "parameters": in_path + in_query,
        "responses": {"200": {"description": "Success", "content": content}, "default": failure},
    }


def _schemas(operations: Sequence[Operation]) -> tuple[dict[object, Schema], Schema]:
    """Gives the schema of each body and reply, and the components that they refer to.

    They are made in one call, so that pydantic can tell types of the same name apart.
    """
    types = dict.fromkeys([ErrorReply, *(kind for each in operations for kind in (each.body, each.reply) if kind)])
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types], ref_template="#/components/schemas/{model}"
    )
    bodies = [component for title, component in shared["$defs"].items() if title.endswith("Body")]
    for body in bodies:
        for name in _EXAMPLES.keys() & body.get("required", ()):
            body["properties"][name]["examples"] = [_EXAMPLES[name]]
    return {kind: schemas[kind, "validation"] for kind in types}, shared["$defs"]


def _request_body(operation: Operation, schema: Schema) -> Schema:
    content = {JSON: {"schema": schema}}
    if operation.form:
        content["multipart/form-data"] = {"schema": operation.form}
    return {"required": True, "content": content}
