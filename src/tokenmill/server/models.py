"""Finds the model that a request names, checks that its key may use it, and waits for it to be loaded."""

import asyncio
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.requests import Request as RawRequest

from tokenmill.errors import InvalidRequestError, OutOfMemoryError, RequestTimeoutError, quoted
from tokenmill.llm.checks import wrong_task
from tokenmill.llm.registry import ModelEntry, ModelRegistry
from tokenmill.llm.summary import ModelSummary
from tokenmill.server.access import require_key
from tokenmill.server.allowance import Allowance, meter_of
from tokenmill.server.body import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, parse_object, read_body
from tokenmill.server.failures import HttpError, shutting_down
from tokenmill.server.replies import JsonReply
from tokenmill.types.observation import Task
from tokenmill.types.timeline import now

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

T = TypeVar("T")

DOCUMENTS_SUFFIX = "+documents"  # After a model's name, it asks for an answer from the stored documents.

_WITH_SUFFIX = re.compile(rf"(.*){re.escape(DOCUMENTS_SUFFIX)}(?::[^+]*)?", re.DOTALL)  # A collection may follow.
_LOOK_UP_EVERY_S = 0.25  # A request that waits for a load notices within this time that its client has left.


class _NotLoadedError(Exception):
    """Ends the work on a worker thread, so that the wait for a load takes up none of those."""


class ModelHold:
    """One request's hold on its model, which is not unloaded before `release`."""

    def __init__(self, raw: RawRequest) -> None:
        self.name: str | None = None  # This is the model's own name, whichever alias the request used.
        self._raw = raw
        self._entry: ModelEntry | None = None
        self._may_load = False
        self._loading: Future[ServedModel] | None = None

    def take(self, name: object, task: Task | None = None) -> "ServedModel":
        """Call it within `run`. A second call gives the same model, even if a reload has replaced it since.

        A model that cannot do the task is not loaded only to refuse. Without a task, any model will do.
        """
        while self._loading is None:
            entry = find_entry(self._raw, name, task or "generate")
            if task and task != entry.task and not entry.model:
                raise wrong_task(entry.name, entry.task, task)
            self.name = entry.name
            if not (entry.model or self._may_load):
                raise _NotLoadedError
            if loading := entry.hold():
                self._entry, self._loading = entry, loading
        if not self._loading.done():
            raise _NotLoadedError
        if error := self._loading.exception():
            raise _unavailable(self.name, error)
        return self._loading.result()

    async def run(
        self, workers: Executor, work: Callable[[], T], allowance: Allowance, is_abandoned: Callable[[], bool] = bool
    ) -> T:
        """Runs `work` on a worker thread, and again from its start if it had to wait for the model."""
        while True:
            with suppress(_NotLoadedError):
                return await asyncio.get_running_loop().run_in_executor(workers, work)
            if self._entry and self._loading:
                await self._wait_for_load(self._loading, self._entry.request_timeout_s, is_abandoned)
            else:  # A load may put out another team's model, so a key that is over its limits starts none.
                await allowance.admit(1)
                self._may_load = True

    async def _wait_for_load(
        self, loading: "Future[ServedModel]", timeout_s: float | None, is_abandoned: Callable[[], bool]
    ) -> None:
        timeline, loaded = self._raw.state.timeline, asyncio.wrap_future(loading)
        loaded.add_done_callback(asyncio.Future.exception)  # `take` reports a failure, so asyncio need not log it.
        try:
            while not (await asyncio.wait([loaded], timeout=_LOOK_UP_EVERY_S))[0]:
                if is_abandoned():
                    raise shutting_down()  # This is the only cause that a client can still hear of.
                if timeout_s and now() - timeline.started > timeout_s:
                    raise RequestTimeoutError(
                        f"{self.name} was still loading after {timeout_s:g} s (--request-timeout)."
                    )
        finally:
            timeline.loaded = now()

    def release(self) -> None:
        if self._entry:
            self._entry.release()
        self._entry = self._loading = None


def listed_models(raw: RawRequest) -> list[ModelEntry]:
    """Gives the models that the request's key may see."""
    key = require_key(raw)
    return [entry for entry in _registry(raw).listed() if key.may_use(entry.name)]


def find_entry(raw: RawRequest, name: object, task: Task = "generate") -> ModelEntry:
    """Without a name, this takes the key's first model that can do the task, or else its first of all."""
    key = require_key(raw)
    if name in (None, ""):
        usable = [each for each in _registry(raw).entries() if each.is_listed or each.task == task]
        default = min((each for each in usable if key.may_use(each.name)), key=lambda e: e.task != task, default=None)
        if default is None:
            raise HttpError(404, "model_not_found", "No model is served here at the moment.", param="model")
        return default
    if not isinstance(name, str):
        raise InvalidRequestError("model must be a string.", param="model")
    entry = _registry(raw).find(name)
    if entry and key.may_use(entry.name):
        return entry
    choices = f"Choose from: {', '.join(each.name for each in listed_models(raw)) or 'none'}."
    if entry:
        message = f"The key {key.name} may not use the model {quoted(name)}. {choices}"
        raise HttpError(403, "model_not_allowed", message, param="model")
    raise HttpError(404, "model_not_found", f"The model {quoted(name)} is not served here. {choices}", param="model")


def find_summary(raw: RawRequest, name: object) -> ModelSummary:
    """Describes a model without loading it."""
    try:
        return find_entry(raw, name).summary
    except LookupError:
        message = f"{quoted(name)} is the document store's own model, and is described once it has been used."
        raise HttpError(404, "model_not_found", message, param="model") from None


def split_documents_suffix(models: ModelRegistry, name: object) -> tuple[object, bool]:
    """Gives the name without the suffix, and whether it had one. A model that is really called so keeps its name."""
    if isinstance(name, str) and (parts := _WITH_SUFFIX.fullmatch(name)) and not models.named(name):
        return parts[1], True
    return name, False


async def with_model(raw: RawRequest, workers: Executor, work: Callable[[ModelHold], T]) -> T:
    """Serves a route that needs a model's tokenizer but not the engine."""
    hold, allowance = ModelHold(raw), Allowance(meter_of(raw))
    try:
        return await hold.run(workers, lambda: work(hold), allowance)
    finally:
        allowance.close()
        hold.release()


async def answer_about_model(
    raw: RawRequest, work: Callable[["ServedModel", Mapping[str, Any]], T], *, takes_images: bool = False
) -> JsonReply[T]:
    """`work` gets the model that the body names, and the body, on a worker thread."""
    body = await read_body(raw, MAX_IMAGE_BODY_BYTES if takes_images else MAX_BODY_BYTES)

    def reply(hold: ModelHold) -> JsonReply[T]:
        fields = parse_object(body)
        return JsonReply(work(hold.take(fields.get("model")), fields))

    return await with_model(raw, raw.app.state.traffic.workers_for(body), reply)


def _registry(raw: RawRequest) -> ModelRegistry:
    models: ModelRegistry = raw.app.state.host.models
    return models


def _unavailable(name: str | None, error: BaseException) -> HttpError:
    if isinstance(error, OutOfMemoryError):
        message = f"{name} cannot be loaded now, and no idle model can make room for it. {error}"
        return HttpError(503, "insufficient_memory", message, "overload")
    return HttpError(503, "model_load_failed", f"{name} could not be loaded. {error}", "internal")
