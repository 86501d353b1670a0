"""The OpenAPI 3.1 document. Requests are described by the models that validate them."""

import json
import re
from functools import cache
from itertools import product

from pydantic import TypeAdapter

from tokenmill import __version__
from tokenmill.server.openapi.operations import JSON, OPERATIONS, Access, Operation, Schema

_WHO: dict[Access, str] = {
    "open": "Needs no key.",
    "key": "Needs a key if the server has an API key.",
    "reader": "Reading stored documents needs a key, or a local client if the server has no API key.",
    "admin": "Needs the strongest key that the server has, or a local client if it has none.",
}
_ERROR: Schema = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param", "code"],
            "properties": {
                **{name: {"type": "string"} for name in ("message", "type", "code")},
                "param": {"type": ["string", "null"]},
            },
        }
    },
}
_MODEL_FIELD: Schema = {"properties": {"model": {"type": "string", "description": "A name from /v1/models."}}}
# By field name. A fuzzer that starts from these gets past the checks that a schema cannot state.
_EXAMPLES = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    **dict.fromkeys(("prompt", "text"), "The capital of France is"),
    **dict.fromkeys(("content", "query"), "Where is Paris?"),
    "input": "Paris is the [MASK] of France.",
}


@cache
def document_json() -> str:
    paths: dict[str, Schema] = {}
    bodies, models = _body_schemas()
    for tag, operations in OPERATIONS.items():
        for operation in operations:
            for path, method in product(operation.paths.split(), operation.methods.lower().split()):
                described = paths.setdefault(path, {})[method] = _describe(
                    operation, path, tag, bodies.get(operation.reply)
                )
                if operation.body and method != "get":
                    described["requestBody"] = _request_body(operation, bodies[operation.body])
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Tokenmill", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": {**models, "Error": _ERROR},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
    return json.dumps(document)


def _describe(operation: Operation, path: str, tag: str, reply: Schema | None) -> Schema:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    in_query = [{"name": name, "in": "query", "schema": schema} for name, schema in operation.query.items()]
    # Inferflow's routes fail in shapes of their own.
    failure = {} if tag == "Inferflow" else {"content": {JSON: {"schema": {"$ref": "#/components/schemas/Error"}}}}
    content = {kind: {"schema": reply} if reply and kind == JSON else {} for kind in operation.gives}
    return {
        "tags": [tag],
        "summary": operation.summary,
        "description": _WHO[operation.access],
        "security": [] if operation.access == "open" else [{"key": []}, {}],
        "parameters": in_path + in_query,
        "responses": {
            "200": {"description": "Success", "content": content},
            "default": {"description": "Failure", **failure},
        },
    }


def _body_schemas() -> tuple[dict[object, Schema], Schema]:
    """Each body's schema, and the models that they refer to. Made together, so that equal names are told apart."""
    operations = [each for group in OPERATIONS.values() for each in group]
    bodies = dict.fromkeys(body for each in operations for body in (each.body, each.reply) if body)
    schemas, shared = TypeAdapter.json_schemas(
        [(body, "validation", TypeAdapter(body)) for body in bodies], ref_template="#/components/schemas/{model}"
    )
    requests = [model for title, model in shared["$defs"].items() if title.endswith("Body")]
    for model in requests:
        for name in _EXAMPLES.keys() & model.get("required", ()):
            model["properties"][name]["examples"] = [_EXAMPLES[name]]
    return {body: schemas[body, "validation"] for body in bodies}, shared["$defs"]


def _request_body(operation: Operation, schema: Schema) -> Schema:
    content = {JSON: {"schema": {"allOf": [schema, _MODEL_FIELD]} if operation.names_model else schema}}
    if operation.form:
        content["multipart/form-data"] = {"schema": operation.form}
    return {"required": True, "content": content}
