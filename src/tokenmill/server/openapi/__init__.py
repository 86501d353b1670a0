"""`GET /openapi.json`. The document is built at the first request, to keep it out of the start-up time."""

from starlette.requests import Request as RawRequest
from starlette.responses import Response

from tokenmill.server.operation import Operation
from tokenmill.server.replies import JSON


def openapi(raw: RawRequest) -> Response:
    from tokenmill.server.openapi.document import document_json

    state = raw.app.state
    if not hasattr(state, "openapi_json"):
        state.openapi_json = document_json(state.operations)
    return Response(state.openapi_json, media_type=JSON)


OPERATIONS = [Operation("GET", "/openapi.json", "Get this document", openapi)]
