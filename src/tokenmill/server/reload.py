"""Takes up changed settings while the server runs, at SIGHUP or `POST /admin/reload`."""

import asyncio
import logging
import ssl
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import fields, replace
from typing import Any

from starlette.requests import Request as RawRequest
from typing_extensions import TypedDict

from tokenmill.config.keys import KeySettings
from tokenmill.config.settings import ModelSettings, ServerSettings, Settings
from tokenmill.errors import ModelError, SettingsError, TokenmillError
from tokenmill.server.failures import HttpError
from tokenmill.server.listener import tls_context
from tokenmill.server.operation import Operation
from tokenmill.server.replies import JsonReply

logger = logging.getLogger("tokenmill.server")

Reread = Callable[[], Settings]  # It reads the settings file again, and lays the flags over it.
Follower = Callable[[ServerSettings, ssl.SSLContext | None], None]

_NESTED = ("models", "server", "retrieval")


class NameChanges(TypedDict):
    added: list[str]
    changed: list[str]
    removed: list[str]


class Reloaded(TypedDict):
    models: NameChanges
    keys: NameChanges
    needs_restart: list[str]  # These settings differ from the running ones, and were left as they are.


class Reloader:
    """Either all that can change does, or nothing does: whatever may fail comes before the first change."""

    def __init__(
        self,
        settings: Settings,
        reread: Reread | None,
        change_models: Callable[[Sequence[ModelSettings]], None] | None = None,
    ) -> None:
        """Without `reread` only the certificate can change.

        A gateway has no `change_models`, and refuses a file that its replicas cannot follow. Otherwise its keys could
        name models that no replica serves.
        """
        self.reread = reread
        self.followers: list[Follower] = []  # Each gets the new settings and certificate, and must not fail.
        self._running = settings
        self._change_models = change_models
        self._turn = threading.Lock()  # One reload runs at a time.
        self._lock = threading.Lock()
        self._waiting: Future[Reloaded] | None = None

    def start(self) -> Future[Reloaded]:
        """Reloads on another thread, and logs the outcome. Callers share a reload that has not yet read the file."""
        with self._lock:
            if self._waiting is None:
                self._waiting = Future()
                self._waiting.set_running_or_notify_cancel()  # One caller's leaving must not cancel it for all.
                # A daemon, so that a long download does not hold up the server's exit.
                threading.Thread(target=self._run, args=[self._waiting], name="tokenmill-reload", daemon=True).start()
            return self._waiting

    def _run(self, outcome: Future[Reloaded]) -> None:
        with self._turn:
            with self._lock:
                self._waiting = None
            try:
                outcome.set_result(self._reload())
            except TokenmillError as error:
                logger.error("The reload changed nothing. %s", error)
                code = "model_load_failed" if isinstance(error, ModelError) else "invalid_settings"
                outcome.set_exception(HttpError(400, code, f"Nothing was changed.\n{error}"))
            except Exception:
                logger.exception("The reload failed.")
                outcome.set_exception(HttpError(500, "internal_error", "The reload failed; see the log.", "internal"))

    def _reload(self) -> Reloaded:
        old = self._running
        wanted = self.reread() if self.reread else old
        new = self._reachable(wanted)
        needs_restart = _differences(new, wanted)
        if needs_restart and not self._change_models:
            raise SettingsError(
                f"These settings cannot change while replicas run: {', '.join(needs_restart)}. "
                "Put them back, or restart the server."
            )
        tls = tls_context(new.server)
        if self._change_models and new.models != old.models:
            self._change_models(new.models)
        for follower in self.followers:
            follower(new.server, tls)
        self._running = new
        report: Reloaded = {
            "models": _compare(old.models, new.models),
            "keys": _compare(old.server.keys, new.server.keys),
            "needs_restart": needs_restart,
        }
        _log(report)
        return report

    def _reachable(self, wanted: Settings) -> Settings:
        """Gives the running settings, with all of the wanted ones that can change without a restart."""
        running = self._running
        server = replace(running.server, keys=wanted.server.keys, cors_origins=wanted.server.cors_origins)
        if server.tls_cert and wanted.server.tls_cert:  # A port cannot change between HTTP and HTTPS under its clients.
            server = replace(server, tls_cert=wanted.server.tls_cert, tls_key=wanted.server.tls_key)
        return replace(running, server=server, models=wanted.models if self._change_models else running.models)


def _compare(old: Sequence[ModelSettings | KeySettings], new: Sequence[ModelSettings | KeySettings]) -> NameChanges:
    before, after = ({each.name or "": each for each in side} for side in (old, new))
    return {
        "added": [name for name in after if name not in before],
        "changed": [name for name in after if name in before and after[name] != before[name]],
        "removed": [name for name in before if name not in after],
    }


def _differences(running: Settings, wanted: Settings) -> list[str]:
    """Names each setting that differs, as the file would."""
    parts: list[tuple[Any, Any]] = [
        (running, wanted),
        (running.server, wanted.server),
        (running.retrieval, wanted.retrieval),
    ]
    names = [f"server.{name}" for pair in parts for name in _differing_fields(*pair) if name not in _NESTED]
    before, after = ({model.name: model for model in side.models} for side in (running, wanted))
    for model in before | after:
        if model in before and model in after:
            names += [f"models.{model}.{name}" for name in _differing_fields(before[model], after[model])]
        else:
            names.append(f"models.{model}")
    return names


def _differing_fields(first: Any, second: Any) -> list[str]:
    return [each.name for each in fields(first) if getattr(first, each.name) != getattr(second, each.name)]


def _log(report: Reloaded) -> None:
    changes = [
        f"{kind} {how}: {', '.join(names)}"  # type: ignore[arg-type]
        for kind, each in (("models", report["models"]), ("keys", report["keys"]))
        for how, names in each.items()
        if names
    ]
    logger.info("Reloaded the settings (%s).", "; ".join(changes) or "the same models and keys")
    if report["needs_restart"]:
        logger.warning("These settings change only with a restart: %s.", ", ".join(report["needs_restart"]))


async def reload(raw: RawRequest) -> JsonReply[Reloaded]:
    return JsonReply(await asyncio.wrap_future(raw.app.state.reloader.start()))


OPERATIONS = [Operation("POST", "/admin/reload", "Read the settings file and the certificate again", reload, "admin")]
