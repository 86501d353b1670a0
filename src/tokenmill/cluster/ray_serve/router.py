"""Routes requests by their prefix, as a policy for Ray Serve's router. It runs in the gateway's process."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from tokenmill.cluster.prefixes import Balancer


class PrefixRouter(RequestRouter):
    # Serve moves on to the second choice if the first is slower than this to tell its load. Its default of 0.1 s is
    # within what a replica takes whose cores are all busy.
    queue_len_response_deadline_s = 1.0

    def initialize_state(self, **_: Any) -> None:
        self._balancer: Balancer[ReplicaID] = Balancer()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        others = {replica.replica_id: replica for replica in candidate_replicas}
        chosen = self._balancer.choose(list(others), pending_request.kwargs["hashes"])
        # The request counts at once, because a whole burst is routed before the first of it is sent.
        self._balancer.place(pending_request.metadata.internal_request_id, chosen)
        pending_request.routing_context.should_backoff = True
        # Serve tries these groups in order, so the other replicas are only a fallback.
        first_choice = others.pop(chosen)
        return [[first_choice], list(others.values())]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        self._balancer.move(pending_request.metadata.internal_request_id, replica_id)
        self._balancer.remember(replica_id, pending_request.kwargs["hashes"])

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._balancer.release(internal_request_id)
