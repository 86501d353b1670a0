"""One declaration for each route, from which its routing, its access check and its OpenAPI entry all come."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as RawRequest
from starlette.responses import Response
from starlette.routing import Route

from tokenmill.errors import RequestError
from tokenmill.server.access import require_admin, require_key, require_reader
from tokenmill.server.dialect import Dialect, Refuse, refuse_as_openai
from tokenmill.server.failures import HttpError, as_http_error
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.replies import EVENT_STREAM, JSON

Schema = dict[str, Any]
Access = Literal["open", "key", "reader", "admin"]

STRING: Schema = {"type": "string"}


@dataclass(frozen=True)
class Operation:
    methods: str  # Spaces separate the methods, and likewise the paths.
    paths: str  # They are written in Starlette's syntax.
    summary: str
    handler: Callable[[RawRequest], Awaitable[Response] | Response]  # A plain function runs on a thread.
    access: Access = "key"
    checks_access_itself: bool = False  # An HttpRequest does, so that a refusal leaves a record.
    refuse: Refuse = refuse_as_openai
    body: Any = None  # This is the pydantic model that validates the body, or a union of them.
    form: Schema | None = None  # The route accepts this multipart form in place of the body.
    query: Mapping[str, Schema] = field(default_factory=dict)
    media_types: tuple[str, ...] = (JSON,)
    dialect: Dialect | None = None  # If there is one, its writer makes the reply instead of the handler.

    @property
    def reply(self) -> Any:
        """Reads the type of the JSON reply off the code that writes it. Gives None if that code states none."""
        if self.dialect:
            _, writer = get_args(_return_type(self.dialect.translate))
            return _return_type(writer.whole)
        return next(iter(get_args(_return_type(self.handler))), None)


def model_operation(
    paths: str,
    summary: str,
    dialect: Dialect,
    body: Any,
    *,
    methods: str = "POST",
    streams: bool = True,
    access: Access = "key",
) -> Operation:
    """Declares a route that runs a model."""

    async def handler(raw: RawRequest) -> Response:
        return HttpRequest(dialect, raw)

    return Operation(
        methods,
        paths,
        summary,
        handler,
        access,
        checks_access_itself=True,
        refuse=dialect.refuse,
        body=body,
        media_types=(JSON, EVENT_STREAM) if streams else (JSON,),
        dialect=dialect,
    )


def routes_of(operations: Iterable[Operation]) -> list[Route]:
    """Makes one route for each path, so that a 405 names all the methods that the path has."""
    by_path: dict[str, dict[str, Operation]] = {}
    for operation in operations:
        for path in operation.paths.split():
            by_path.setdefault(path, {}).update(dict.fromkeys(operation.methods.split(), operation))
    return [Route(path, partial(_answer, by_method), methods=list(by_method)) for path, by_method in by_path.items()]


async def _answer(by_method: Mapping[str, Operation], raw: RawRequest) -> Response:
    operation = by_method["GET" if raw.method == "HEAD" else raw.method]
    handler: Callable[[RawRequest], Any] = operation.handler
    try:
        if not operation.checks_access_itself:
            _require(operation.access, raw)
        is_async = inspect.iscoroutinefunction(handler)
        response: Response = await (handler(raw) if is_async else run_in_threadpool(handler, raw))
    except (HttpError, RequestError) as error:
        return operation.refuse(as_http_error(error), False)
    return response


def _require(access: Access, raw: RawRequest) -> None:
    if access == "key":
        require_key(raw)
    elif access == "reader":
        require_reader(raw)
    elif access == "admin":
        require_admin(raw)


def _return_type(function: Callable[..., Any]) -> Any:
    return inspect.signature(function).return_annotation
