"""Deploys the replicas as a Ray Serve application, and gives the gateway a handle on it."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from tokenmill.cluster.link import Invitation
from tokenmill.cluster.ray_serve.actor import Replica
from tokenmill.cluster.sizing import Sizing, replica_settings
from tokenmill.config.settings import Settings
from tokenmill.errors import EngineError

UPSCALE_DELAY_S = 10
# The delay is long because a replica takes its prefix cache with it, and is slow to bring back.
DOWNSCALE_DELAY_S = 300
LOOK_BACK_S = 15
RETIREMENT_S = 600  # A replica that is scaled away gets this long to finish its answers.

_ROUTER = "tokenmill.cluster.ray_serve.router.PrefixRouter"


class Deployment:
    def __init__(self, name: str) -> None:
        """An application of this name that an earlier gateway left behind will be replaced."""
        self._name = name
        self._handle: DeploymentHandle[Any] | None = None
        self._calls: set[asyncio.Task[None]] = set()

    def start(self, settings: Settings, sizing: Sizing, invitation: Invitation) -> None:
        """Starts the deployment, and returns before the replicas have loaded."""
        serve.start(proxy_location="Disabled")  # A Serve that is already running keeps its proxies.
        replicas = serve.deployment(Replica).options(**deployment_options(settings, sizing))
        target = serve.RunTarget(
            replicas.bind(replica_settings(settings), sizing.cores, invitation), self._name, route_prefix=None
        )
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)

    def is_running(self) -> bool:
        """Returns whether the first replicas have all started, or raises EngineError if Serve has given up."""
        status = serve.status().applications[self._name]
        if status.status == "DEPLOY_FAILED":
            reasons = [each.message for each in status.deployments.values()]
            raise EngineError("\n".join(["Ray could not start the replicas.", *(reasons or [status.message])]))
        return bool(status.status == "RUNNING")

    def offer(self, request_id: int, hashes: Sequence[int], on_failure: Callable[[], None]) -> None:
        """Has Serve pass the request id to a replica.

        The call is never cancelled, because the gateway itself turns away a replica that claims a request too late.
        """
        call = asyncio.create_task(self._call(request_id, hashes, on_failure))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    def delete(self) -> None:
        if self._handle:
            serve.delete(self._name)

    async def _call(self, request_id: int, hashes: Sequence[int], on_failure: Callable[[], None]) -> None:
        assert self._handle is not None
        try:
            await self._handle.remote(request_id, hashes=hashes)
        except (RayError, RayServeException):
            on_failure()


def deployment_options(settings: Settings, sizing: Sizing) -> dict[str, Any]:
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": sizing.cores, "num_gpus": sizing.gpus},
        # Ray's default of 5 would starve the batch. With this, each replica's own limits are the only ones.
        "max_ongoing_requests": settings.server.max_connections,
        "max_queued_requests": settings.server.max_connections,
        "graceful_shutdown_timeout_s": RETIREMENT_S,
        "graceful_shutdown_wait_loop_s": 0.2,
        "health_check_period_s": 2,
        "health_check_timeout_s": 10,  # Serve replaces a replica after three such timeouts in a row.
        "logging_config": {"enable_access_log": False},
    }
    if settings.routing == "prefix":
        options["request_router_config"] = RequestRouterConfig(request_router_class=_ROUTER)  # type: ignore[arg-type]
    if sizing.min_replicas == sizing.max_replicas:
        return options | {"num_replicas": sizing.max_replicas}
    scaling = {
        "min_replicas": sizing.min_replicas,
        "max_replicas": sizing.max_replicas,
        # What is ongoing beyond one batch is waiting in a queue.
        "target_ongoing_requests": min(model.max_concurrent for model in settings.models),
        "look_back_period_s": LOOK_BACK_S,
        "upscale_delay_s": UPSCALE_DELAY_S,
        "downscale_delay_s": DOWNSCALE_DELAY_S,
    }
    return options | {"autoscaling_config": scaling}
