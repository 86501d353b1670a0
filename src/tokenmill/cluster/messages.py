"""What the gateway and a replica say to each other. A ticket names one attempt at one HTTP request."""

import logging
from dataclasses import dataclass

from starlette.types import Message, Scope

from tokenmill.errors import TokenmillError
from tokenmill.server.failures import HttpError
from tokenmill.telemetry.uplink import Dispatch
from tokenmill.types.observation import ModelInfo


def replica_lost() -> HttpError:
    return HttpError(502, "replica_lost", "The replica that had this request was lost. Send it again.", "internal")


@dataclass(slots=True)
class Loaded:
    """A replica is ready for requests."""

    replica: str
    models: list[ModelInfo]


@dataclass(slots=True)
class LoadFailed:
    error: TokenmillError


@dataclass(slots=True)
class Leaving:
    """A replica was asked to go, and has finished its requests."""


@dataclass(slots=True)
class Claim:
    """Ray gave the ticket to this replica, which asks for the request."""

    ticket: int


@dataclass(slots=True)
class Open:
    """The answer to a claim."""

    ticket: int
    scope: Scope
    received: list[Message]  # what has been read from the client so far
    waited_s: float  # since the request's head arrived; machines do not share a clock
    draining: bool


@dataclass(slots=True)
class Want:
    """The app waits for more of the body, or for the client to leave."""

    ticket: int


@dataclass(slots=True)
class Give:
    """The answer to a want, or to a claim that came too late."""

    ticket: int
    message: Message


def hang_up(ticket: int) -> Give:
    return Give(ticket, {"type": "http.disconnect"})


@dataclass(slots=True)
class Send:
    ticket: int
    message: Message


@dataclass(slots=True)
class Streaming:
    """What the gateway needs to end and record a stream, should the replica not live to do so."""

    ticket: int
    last_words: bytes  # the protocol's own error event
    request_id: str
    model_name: str | None


@dataclass(slots=True)
class Done:
    """The app has returned."""

    ticket: int


@dataclass(slots=True)
class Abort:
    """The time for shutting down has run out."""


@dataclass(slots=True)
class Dismiss:
    """The gateway is about to exit, and wants the last figures."""


AboutTicket = Claim | Want | Send | Streaming | Done
ToGateway = AboutTicket | Loaded | LoadFailed | Leaving | Dispatch | logging.LogRecord
ToReplica = Open | Give | Abort | Dismiss
