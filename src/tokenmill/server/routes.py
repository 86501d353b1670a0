"""Every operation of the server, under the heading that it has in the OpenAPI document. A protocol is one line here."""

from collections.abc import Mapping, Sequence

from starlette.responses import Response

from tokenmill.server import dashboard, health, monitoring, openapi, reload
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.operation import Operation
from tokenmill.server.protocols import anthropic, encoders, inferflow, layar, llama_cpp, ollama, openai
from tokenmill.server.retrieval import routes as documents

# In a cluster the gateway answers these, and no replica does.
MONITOR_OPERATIONS = [*monitoring.OPERATIONS, *dashboard.OPERATIONS, *reload.OPERATIONS]

OPERATIONS: Mapping[str, Sequence[Operation]] = {
    "OpenAI": openai.OPERATIONS,
    "Anthropic": anthropic.OPERATIONS,
    "Ollama": ollama.OPERATIONS,
    "llama.cpp": llama_cpp.OPERATIONS,
    "Encoders": encoders.OPERATIONS,
    "Documents": documents.OPERATIONS,
    "Layar": layar.OPERATIONS,
    "Inferflow": inferflow.OPERATIONS,
    "Monitoring": [*health.OPERATIONS, *MONITOR_OPERATIONS, *openapi.OPERATIONS],
}


def refusal(path: str, error: HttpError, *, stream: bool) -> Response:
    """Words an error as the protocol that owns the path would. The gateway needs this when no replica can answer."""
    for operations in OPERATIONS.values():
        for operation in operations:
            if path in operation.paths.split():
                return operation.refuse(error, stream)
    return error_response(error)
