"""Defines the class that Ray Serve runs in each replica's process."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica

from tokenmill.cluster.link import Invitation, Link
from tokenmill.cluster.messages import LoadFailed
from tokenmill.cluster.ray_serve.runtime import node_address
from tokenmill.cluster.replica.service import GatewayLink, LogForwarder, ReplicaService
from tokenmill.config.machine import GIL_SWITCH_S, usable_cores
from tokenmill.config.settings import Settings
from tokenmill.errors import EngineError, TokenmillError
from tokenmill.llm.host import ModelHost


class Replica:
    _service: ReplicaService | None = None

    async def __init__(self, settings: Settings, cores: int, invitation: Invitation) -> None:  # type: ignore[misc]
        _listen_only_on_the_node()
        sys.setswitchinterval(GIL_SWITCH_S)
        name = serve.get_replica_context().replica_id.unique_id
        # The link comes first, so that a replica whose gateway is gone loads nothing.
        link: GatewayLink = Link(*await invitation.accept())
        _log_to(LogForwarder(name, link))
        try:
            # Ray counts logical cores, and one thread per physical core is faster.
            self._host = ModelHost(replace(settings, threads=settings.threads or min(cores, usable_cores())))
            self._service = ReplicaService(name, link, self._host, settings, on_cut_off=lambda: os._exit(1))
        except TokenmillError as error:
            link.send(LoadFailed(error))
            await link.close()
            raise
        self._link = link
        gc.freeze()  # Otherwise every full garbage collection would pause all streams to look at Ray's modules again.

    async def __call__(self, request_id: int, *, hashes: Sequence[int]) -> None:
        """Answers one request. Only the router needs `hashes`, and it finds them among the call's arguments."""
        assert self._service
        await self._service.answer(request_id)

    async def check_health(self) -> None:
        """Closes the link if the engine is stuck.

        Serve alone would wait for the stuck requests. Once the link is gone, the gateway retries them and this process
        ends.
        """
        if reason := self._host.health():
            logging.getLogger("tokenmill.cluster").error("Giving up: %s", reason)
            await asyncio.sleep(0)  # This lets the log line reach the link before it closes.
            await self._link.close()
            raise EngineError(reason)

    async def __del__(self) -> None:
        if service := self._service:
            self._service = None
            await service.close()
            self._host.close()


def _listen_only_on_the_node() -> None:
    """Makes Serve bind this replica's port to the node's own address.

    By default Serve opens that port on every interface, even if the node is on loopback.
    """
    address = node_address()
    on_the_node = f"[{address}]:0" if ":" in address else f"{address}:0"
    add_port: Callable[[object, str], int] = add_port_to_grpc_server
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, on_the_node)  # type: ignore[attr-defined]


def _log_to(handler: logging.Handler) -> None:
    logger = logging.getLogger("tokenmill")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
