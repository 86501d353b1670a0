"""Answers the load tester's requests as a deployment would: it checks them, routes them and keeps their time limits."""

import asyncio
import random
from binascii import hexlify
from collections import Counter
from dataclasses import dataclass

from tokenmill.bench.load.server import Prepared
from tokenmill.bench.results import Notice, Prediction, Record, ServerFacts, ServerView
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.prompt import Prompt, TokenIds
from tokenmill.cache import CacheManager
from tokenmill.cache.allocation import last_turn_ends
from tokenmill.cluster.prefixes import MAX_BODY_BYTES, Balancer, prefix_hashes
from tokenmill.config.machine import processor_name
from tokenmill.engine.speculation import ExpertLoad
from tokenmill.errors import InvalidRequestError, RequestError, RequestTimeoutError
from tokenmill.predict.deployment import Deployment
from tokenmill.predict.drafts import StatedDrafter
from tokenmill.predict.prompts import Prompts
from tokenmill.predict.replica import REQUEST_OVERHEAD_S, Peaks, SimulatedReplica, SimulatedRequest
from tokenmill.predict.step_cost import StepCost
from tokenmill.scheduler import Sequence
from tokenmill.types.request import Progress
from tokenmill.types.timeline import Timeline
from tokenmill.wording import counted

_CHARS_PER_TOKEN = 5  # A synthetic word has four letters and a space.
_STATUS = {"validation": 400, "overload": 429, "timeout": 504}
_STAGES = ("validation", "queue", "prefill", "decode")


@dataclass(frozen=True)
class Costs:
    model: StepCost
    guesser: StepCost | None = None  # This is the cost of a draft model or an MTP layer.
    doubts: tuple[Notice, ...] = ()


class SimulatedServer:
    """It serves one load test, on a SimulatedLoop."""

    simulated = True

    def __init__(self, deployment: Deployment, costs: Costs, prompts: Prompts, prediction: Prediction) -> None:
        self._deployment, self._costs, self._prompts, self._prediction = deployment, costs, prompts, prediction
        self._max_length = deployment.max_length
        self._balancer, self._stages_s, self._requests = Balancer[int](), Counter[str](), 0

    def now(self) -> float:
        return self._loop.time()

    async def prepare(self, settings: BenchSettings, seed: int) -> Prepared:
        deployment, blueprint = self._deployment, self._deployment.blueprint
        self._loop = asyncio.get_running_loop()  # The terminal reads the clock from a thread of its own.
        self._timeout_s, self._random = settings.timeout_s, random.Random(f"{seed} answers")
        random.seed(seed)  # The balancer breaks ties with it.
        self._replicas = [self._new_replica() for _ in range(deployment.replicas)]
        self._busy_until = [0.0] * deployment.replicas
        replicas = f", {deployment.replicas} replicas" if deployment.replicas > 1 else ""
        facts = ServerFacts(
            url="",
            model=blueprint.name,
            software="tokenmill",
            hardware=f"{processor_name()}, {counted(deployment.threads, 'thread')}{replicas}",
            weights=blueprint.precision.label,
            kv_cache=deployment.pools.dtype,
            max_context=blueprint.max_context,
            max_concurrent=deployment.settings.max_concurrent * deployment.replicas,
        )
        return Prepared(self._prompts.traffic(seed), facts, [*self._costs.doubts], self._prediction)

    async def send(
        self, prompt: Prompt, origin: float = 0.0, *, user: int | None = None, due_s: float | None = None
    ) -> Record:
        sent_s = round(self.now() - origin, 6)
        record = Record(
            user=user,
            due_s=sent_s if due_s is None else min(round(due_s, 6), sent_s),
            sent_s=sent_s,
            asked_input_tokens=prompt.input_tokens,
            asked_output_tokens=prompt.output_tokens,
            repeated_prompt=prompt.repeated,
        )
        progress = Progress(timeline=Timeline(started=self.now()))
        try:
            request = self._new_request(prompt, progress)
            await self._serve(request)
        except RequestError as error:
            record.error, record.error_message = error.error_class, str(error)
            record.status = _STATUS.get(error.error_class)
        else:
            self._note_answer(record, prompt, request)
        record.chunks_s = [round(time - origin, 6) for time in progress.timeline.tokens]
        record.ended_s = round(self.now() - origin, 6)
        self._stages_s.update(_stages(progress.timeline, self.now()))
        self._requests += 1
        return record

    async def mark(self) -> float:
        self._stages_s, self._requests = Counter(), 0
        for replica in self._replicas:
            replica.peaks = Peaks()
        return self.now()

    async def view_since(self, mark: float) -> ServerView:
        """The peaks are those of the busiest replica."""
        peaks = [replica.peaks for replica in self._replicas]
        return ServerView(
            requests=self._requests,
            stages_s={stage: seconds / self._requests for stage, seconds in self._stages_s.items()},
            kv_usage_peak=max(each.kv_usage for each in peaks),
            running_peak=max(each.running for each in peaks),
            waiting_peak=max(each.waiting for each in peaks),
        )

    def close(self) -> None:
        self._replicas.clear()

    def _new_replica(self) -> SimulatedReplica:
        deployment, graph = self._deployment, self._deployment.blueprint.graph
        parts = deployment.settings, CacheManager(graph.cache_groups, deployment.pools), self._costs.model
        if deployment.acceptance_rate is None:
            return SimulatedReplica(*parts)
        drafter = StatedDrafter(deployment.acceptance_rate, ExpertLoad.of(graph), self._costs.guesser, self._random)
        return SimulatedReplica(*parts, drafter, lambda: drafter.drafting_s)

    def _new_request(self, prompt: Prompt, progress: Progress) -> SimulatedRequest:
        ids = self._prompts.encode(prompt)
        if not 0 < len(ids) < self._max_length:
            flag = "--max-context" if len(ids) >= self._deployment.blueprint.max_context else "--kv-cache-tokens"
            raise InvalidRequestError(
                f"The prompt has {len(ids)} tokens, and there is room for {self._max_length} with the answer ({flag})."
            )
        progress.prompt_tokens = len(ids)
        is_text = not isinstance(prompt.content, TokenIds)
        turn_ends = last_turn_ends(ids, self._prompts.tokenizer.end_ids) if is_text else []
        length = max(1, min(prompt.output_tokens, self._max_length - len(ids)))
        answer = self._prompts.answer(prompt, length, self._random)
        return SimulatedRequest(Sequence(ids, turn_ends=turn_ends, progress=progress), answer)

    async def _serve(self, request: SimulatedRequest) -> None:
        name, timers = str(id(request)), []
        index = self._route(name, request.sequence)
        try:
            # A replica reads one request at a time, so those that are sent together do not reach one step.
            self._busy_until[index] = max(self._busy_until[index], self.now()) + REQUEST_OVERHEAD_S
            await asyncio.sleep(self._busy_until[index] - self.now())
            self._replicas[index].submit(request)
            timers = self._set_time_limits(self._replicas[index], request)
            await request.ended.wait()
        finally:
            self._balancer.release(name)
            for timer in timers:
                timer.cancel()
        if request.error:
            raise request.error

    def _route(self, name: str, sequence: Sequence) -> int:
        if len(self._replicas) == 1:
            return 0
        hashes = []
        if self._deployment.routing == "prefix":
            # The gateway compares text, so each token is spelled with four characters, the digits of its low half.
            text = sequence.tokens[: MAX_BODY_BYTES // 4].tobytes()
            hashes = prefix_hashes(b'{"prompt": "%s"}' % hexlify(memoryview(text).cast("H")[::2].tobytes()))
        index = self._balancer.choose(range(len(self._replicas)), hashes)
        self._balancer.place(name, index)
        self._balancer.remember(index, hashes)
        return index

    def _set_time_limits(self, replica: SimulatedReplica, request: SimulatedRequest) -> list[asyncio.TimerHandle]:
        settings, timeline = self._deployment.settings, request.sequence.progress.timeline

        def expire(flag: str, seconds: float) -> None:
            if flag != "--queue-timeout" or timeline.scheduled is None:
                replica.fail(request, RequestTimeoutError(f"The request ran into the limit of {seconds:g} s ({flag})."))

        limits = {
            "--timeout": self._timeout_s,
            "--queue-timeout": settings.queue_timeout_s,
            "--request-timeout": settings.request_timeout_s,
        }
        return [self._loop.call_later(seconds, expire, flag, seconds) for flag, seconds in limits.items() if seconds]

    def _note_answer(self, record: Record, prompt: Prompt, request: SimulatedRequest) -> None:
        progress = request.sequence.progress
        record.status, record.finish_reason = 200, "length"
        record.input_tokens, record.output_tokens = progress.prompt_tokens, len(request.answer)
        record.cached_tokens, record.output_chars = progress.cached_tokens, len(request.answer) * _CHARS_PER_TOKEN
        if self._deployment.acceptance_rate is not None:
            record.drafted_tokens, record.accepted_tokens = progress.drafted_tokens, progress.accepted_tokens
        if prompt.keeps_answer and isinstance(prompt.content, TokenIds):
            record.answer_ids = list(request.answer)
        elif prompt.keeps_answer:
            record.answer_text = self._prompts.tokenizer.decode(request.answer)


def _stages(timeline: Timeline, end: float) -> dict[str, float]:
    timeline.received, timeline.sent = timeline.started, end
    return {stage: seconds for stage, seconds in timeline.stages().items() if stage in _STAGES}
