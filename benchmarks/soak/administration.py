"""The settings file of a soak, and the administrator who keeps changing it while the traffic runs."""

import asyncio
import json
import time
from itertools import count

from traffic import ADMIN, KEYS, MODELS, ON_DEMAND
from wire import PATIENCE_S, ask, message

from tokenmill.config.keys import hash_of

CONCURRENT = 8
_MAX_REST_S = 20


def settings_text(sources, edition):
    """Each edition replaces the busy first model, and gives the visitor's key another secret."""
    tables = {
        f"models.{MODELS[0]}": {"source": sources[0], "max_queue": CONCURRENT + edition % 2},
        f"models.{MODELS[1]}": {"source": sources[1], "max_queue": CONCURRENT},
        f"models.{ON_DEMAND}": {"source": sources[0], "load": "on_demand", "idle_unload_s": 0.3},
        **{f"keys.{name}": {"sha256": hash_of(name.encode()), **rest} for name, rest in KEYS.items()},
        "keys.visitor": {"sha256": hash_of(f"visitor-{edition}".encode())},
    }
    return "".join(
        f"[{heading}]\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in table.items())
        for heading, table in tables.items()
    )


class Administrator:
    def __init__(self, traffic, path, sources):
        self.is_resting = True  # No model is coming or going, so the server's memory should be level.
        self._traffic, self._path, self._sources = traffic, path, sources

    async def run(self, seconds):
        deadline, change_s = time.monotonic() + seconds, 0.0
        for edition in count(1):
            await asyncio.sleep(min(seconds / 10, _MAX_REST_S))
            if edition > 1 and time.monotonic() + change_s > deadline:
                return
            self.is_resting, started = False, time.monotonic()
            await self._traffic.noting_faults(self._change(edition))
            self.is_resting, change_s = True, time.monotonic() - started

    async def _change(self, edition):
        traffic, text = self._traffic, settings_text(self._sources, edition)
        traffic.expect("bad reload", await self._reload(text + "prority = 1\n"), "invalid_settings")
        await traffic.visit(f"visitor-{edition}", "invalid_api_key")
        traffic.expect("reload", await self._reload(text), "answered")
        await traffic.visit(f"visitor-{edition - 1}", "invalid_api_key")
        await traffic.visit(f"visitor-{edition}", "answered")
        async with asyncio.timeout(PATIENCE_S):
            while ON_DEMAND in await self._loaded():
                await asyncio.sleep(0.1)

    async def _reload(self, text):
        self._path.write_text(text)
        return await ask(self._traffic.port, message("/admin/reload", {}, ADMIN))

    async def _loaded(self):
        reply = await ask(self._traffic.port, message("/api/ps", b"", ADMIN, "GET"))
        return [model["name"].removesuffix(":latest") for model in reply.documents[0]["models"]]
