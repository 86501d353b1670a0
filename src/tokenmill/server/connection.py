"""What can go wrong below the routes: too many connections, a head that never ends, and bytes that are not HTTP."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import h11
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from tokenmill.server.failures import HttpError, error_response

MAX_HEAD_BYTES = 64 * 2**10
HEAD_TIMEOUT_S = 30

_LINGER_S = 1  # Closing with unread data resets the connection, which may discard the refusal before it is read.


class Connection(H11Protocol):
    """Adds limits to uvicorn's protocol, and gives its refusals the shape of every other error."""

    def __init__(self, config: Config, server_state: ServerState) -> None:
        super().__init__(config, server_state, app_state={})
        self.admits: Callable[[int], bool] = lambda _: True  # It is given the number of other open connections.
        self.linger_s: float = _LINGER_S
        self.lost = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if not self.admits(others := len(self.connections) - 1):
            message = f"The server has its {others} connections open. Try again, or see --max-connections."
            self._refuse(HttpError(503, "too_many_connections", message, "overload"))
        else:
            self._time_the_head()

    def data_received(self, data: bytes) -> None:
        if not self._refused:
            super().data_received(data)
        if not self._refused:
            self._time_the_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self.lost.set()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        """Uvicorn calls this while it handles the parser's exception."""
        if getattr(sys.exception(), "error_status_hint", None) == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
            message = f"The request's line and headers are longer than the limit of {MAX_HEAD_BYTES} bytes."
            self._refuse(HttpError(431, "head_too_large", message))
        else:
            message = f"The request is not valid HTTP/1.1. This port speaks {self.scheme}."
            self._refuse(HttpError(400, "invalid_http", message))

    def _should_upgrade(self) -> bool:
        return False  # Uvicorn would log a warning, and Java's client offers HTTP/2 in every request.

    def _time_the_head(self) -> None:
        """The clock runs from a head's first byte, and over whatever is left of a body that was refused."""
        if self.cycle and not self.cycle.response_complete:
            self._stop_timer()
        elif not self._timer:
            self._timer = self.loop.call_later(HEAD_TIMEOUT_S, self._give_up)

    def _give_up(self) -> None:
        if self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]:
            message = f"The request's headers did not arrive within {HEAD_TIMEOUT_S} s."
            self._refuse(HttpError(408, "head_timeout", message, "timeout"))
        else:
            self.transport.close()

    def _refuse(self, error: HttpError) -> None:
        self._refused = True
        self.connections.discard(self)
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self.transport.write(_last_response(error))
        if self.transport.can_write_eof():
            with suppress(OSError):  # The client may have left while it waited in the backlog.
                self.transport.write_eof()
        self._stop_timer()
        self._timer = self.loop.call_later(self.linger_s, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


def _last_response(error: HttpError) -> bytes:
    response = error_response(error)
    status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode()
    headers = [b": ".join(header) for header in response.raw_headers]
    return b"\r\n".join([status, *headers, b"connection: close", b"", response.body])
