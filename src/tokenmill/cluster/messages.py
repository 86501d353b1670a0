"""Defines the messages that the gateway and a replica send each other.

A request id is a number by which both know one attempt at one HTTP request. A retry gets a new one, so that late
messages from a lost replica cannot mix with it. Clients never see it: their id for the request is the external id.
"""

import logging
from dataclasses import dataclass

from starlette.types import Message, Scope

from tokenmill.errors import TokenmillError
from tokenmill.server.failures import HttpError
from tokenmill.server.keys import Key
from tokenmill.server.rate_limits import Admission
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
    """A replica could not load its models."""

    error: TokenmillError


@dataclass(slots=True)
class Leaving:
    """A replica was asked to go, and has finished its requests."""


@dataclass(slots=True)
class Claim:
    """Ray gave this replica a request id, and the replica asks for the request itself."""

    request_id: int


@dataclass(slots=True)
class Open:
    """The gateway answers a claim by handing over the request."""

    request_id: int
    scope: Scope
    received: list[Message]  # This is what the gateway has read from the client so far.
    # This is the time since the request's head arrived. It is a duration because machines do not share a clock.
    waited_s: float
    draining: bool
    key: Key | None  # Only the gateway's keys follow a reload, so it looks the key up. None means that it knows none.


@dataclass(slots=True)
class Want:
    """The app waits for more of the body, or for the client to leave."""

    request_id: int


@dataclass(slots=True)
class Give:
    """The gateway answers a `Want` with the client's next ASGI message, or a late `Claim` with a disconnect."""

    request_id: int
    message: Message


def hang_up(request_id: int) -> Give:
    """Returns the message that tells a replica to drop a request, as if its client had left."""
    return Give(request_id, {"type": "http.disconnect"})


@dataclass(slots=True)
class Admit:
    """The app asks whether the request fits its key's limits, which the gateway keeps for all replicas."""

    request_id: int
    tokens: int | None


@dataclass(slots=True)
class Admitted:
    """The gateway answers an `Admit`, with yes or no."""

    request_id: int
    admission: Admission


@dataclass(slots=True)
class Settle:
    """The request has used this many tokens so far."""

    request_id: int
    tokens: int


@dataclass(slots=True)
class Send:
    """The app sends one ASGI message of its reply to the client."""

    request_id: int
    message: Message


@dataclass(slots=True)
class Streaming:
    """A stream begins. With these facts the gateway can end and record it, should the replica be lost."""

    request_id: int
    last_words: bytes  # This is the error event, in the stream's protocol, that the client gets if the replica is lost.
    external_id: str  # This is the id that the client has been told, under which the request is recorded.
    model_name: str | None


@dataclass(slots=True)
class Done:
    """The app has returned."""

    request_id: int


@dataclass(slots=True)
class Abort:
    """The time for shutting down has run out."""


@dataclass(slots=True)
class Dismiss:
    """The gateway is about to exit, and wants the last figures."""


AboutRequest = Claim | Want | Admit | Settle | Send | Streaming | Done
ToGateway = AboutRequest | Loaded | LoadFailed | Leaving | Dispatch | logging.LogRecord
ToReplica = Open | Give | Admitted | Abort | Dismiss
