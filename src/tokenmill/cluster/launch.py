"""Runs the gateway and its replicas until a signal comes."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing

from tokenmill.cluster.gateway.app import Gateway
from tokenmill.cluster.gateway.registry import ReplicaRegistry
from tokenmill.cluster.ray_serve.deployment import Deployment
from tokenmill.cluster.ray_serve.runtime import node_address, running_ray
from tokenmill.cluster.sizing import Sizing
from tokenmill.config.settings import Settings
from tokenmill.server.lifecycle import serve_until_stopped
from tokenmill.server.listener import listen
from tokenmill.server.reload import Reread
from tokenmill.types.observation import ModelInfo
from tokenmill.types.timeline import now

OnReady = Callable[[Mapping[str, Sequence[ModelInfo]]], None]

_POLL_S = 0.25
_REMINDER_S = 30

logger = logging.getLogger("tokenmill.cluster")


def launch(settings: Settings, listener: socket.socket, on_ready: OnReady, reread: Reread | None) -> None:
    with ExitStack() as stack:
        sizing = stack.enter_context(running_ray(settings))
        deployment = Deployment(f"tokenmill-{socket.gethostname()}-{listener.getsockname()[1]}")
        replica_listener = stack.enter_context(listen(node_address(), 0))
        gateway = stack.enter_context(closing(Gateway(settings, replica_listener, deployment.offer, reread)))
        if settings.ray_address:  # A local Ray takes its replicas with it when it stops, but a shared one does not.
            stack.callback(deployment.delete)
        deployment.start(settings, sizing, gateway.registry.invitation)
        startup = _Startup(gateway.registry, deployment, sizing, on_ready)
        serve_until_stopped(
            gateway,
            gateway.traffic,
            settings.server,
            listener,
            startup.begin,
            startup.has_failed,
            gateway.registry.close,
            gateway.reloader,
        )
        if startup.error:
            raise startup.error


class _Startup:
    """Waits for the first replicas on the server's own loop, so that /health and signals are answered meanwhile."""

    def __init__(self, registry: ReplicaRegistry, deployment: Deployment, sizing: Sizing, on_ready: OnReady) -> None:
        self.error: Exception | None = None
        self._registry = registry
        self._deployment = deployment
        self._sizing = sizing
        self._on_ready = on_ready

    def begin(self) -> None:
        # The collector was turned off for a quick start, but the wait for a node with room may last for hours.
        gc.enable()
        self._task = asyncio.create_task(self._run())

    def has_failed(self) -> bool:
        return self.error is not None

    async def _run(self) -> None:
        try:
            await self._registry.open()
            await self._wait_for_replicas()
            self._on_ready({name: peer.models for name, peer in self._registry.replicas.items()})
        except Exception as error:
            self.error = error

    async def _wait_for_replicas(self) -> None:
        sizing, replicas, reminded = self._sizing, self._registry.replicas, now()
        while not (await asyncio.to_thread(self._deployment.is_running) and len(replicas) >= sizing.min_replicas):
            if self._registry.load_error:
                raise self._registry.load_error
            if now() - reminded > _REMINDER_S:
                reminded = now()
                message = "Replicas ready: %d of %d. Each loads once a node has room for it (cores: %d, GPUs: %d)."
                logger.info(message, len(replicas), sizing.min_replicas, sizing.cores, sizing.gpus)
            await asyncio.sleep(_POLL_S)
