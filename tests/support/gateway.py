"""The real gateway and replicas, links included, over scripted engines and without Ray."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import patch

from support.scripted import ScriptedServer
from support.server import PATIENCE_S, Endpoint, wait_for
from tokenmill.cluster.gateway.app import Gateway
from tokenmill.cluster.link import Link
from tokenmill.cluster.replica.service import ReplicaService
from tokenmill.config.settings import ModelSettings, ServerSettings, Settings
from tokenmill.server.lifecycle import serve_until_stopped
from tokenmill.server.listener import listen


class ScriptedReplica:
    def __init__(self, name, link, settings):
        host = ScriptedServer(settings.models[0])
        self.name, self.link, self.model = name, link, host.model
        self.model.tokenizer.has_chat_template = False
        self.is_cut_off = False
        self.service = ReplicaService(name, link, host, settings, lambda: setattr(self, "is_cut_off", True))


class ScriptedCluster(Endpoint):
    """Plays the part of Ray too: a request's id goes to the first replica that is linked, or waits for one."""

    def __init__(self, settings, replica_listener, reread):
        self.settings = settings
        self.gateway = Gateway(settings, replica_listener, self._offer, reread)
        self.replicas, self.waiting_ids = [], []
        self.offers_to_lose = 0
        self.loop = None
        self.stopping = False
        self._tasks = []

    def add_replica(self):
        async def add():
            link = Link(*await self.gateway.registry.invitation.accept())
            self.replicas.append(ScriptedReplica(f"r{len(self.replicas)}", link, self.settings))
            while self.waiting_ids:
                self._tasks.append(asyncio.create_task(self.replicas[-1].service.answer(self.waiting_ids.pop())))

        self.run(add())
        wait_for(lambda: self.replicas[-1].name in self.gateway.registry.replicas, "the replica")
        return self.replicas[-1]

    def kill(self, replica):
        self.loop.call_soon_threadsafe(replica.link.abort)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(PATIENCE_S)

    def begin(self, path, body, **options):
        """The future of a reply."""
        pool = ThreadPoolExecutor(1)
        reply = pool.submit(self.post, path, body, **options)
        pool.shutdown(wait=False)
        return reply

    def records(self, count):
        def listed():
            found = self.get("/stats/requests").json()["requests"]
            return found if len(found) >= count else None

        return wait_for(listed, "the records")

    def start(self):
        self.loop = asyncio.get_running_loop()
        self._tasks.append(asyncio.create_task(self.gateway.registry.open()))

    async def stop(self):
        await self.gateway.registry.close()
        for replica in self.replicas:
            await replica.service.close()

    def _offer(self, request_id, *_):
        if self.offers_to_lose:
            self.offers_to_lose -= 1
        elif linked := [replica for replica in self.replicas if replica.name in self.gateway.registry.replicas]:
            self._tasks.append(asyncio.create_task(linked[0].service.answer(request_id)))
        else:
            self.waiting_ids.append(request_id)


@contextmanager
def scripted_cluster(replicas=2, reread=None, **server_settings):
    settings = Settings(models=(ModelSettings(source="scripted"),), server=ServerSettings(**server_settings))
    with (
        listen("127.0.0.1", 0) as listener,
        listen("127.0.0.1", 0) as replica_listener,
        patch("tokenmill.server.lifecycle.FAULT_NOTICE_S", 0),
    ):
        cluster = ScriptedCluster(settings, replica_listener, reread)
        cluster.port = listener.getsockname()[1]

        def run():
            with closing(cluster.gateway) as gateway:
                hooks = (cluster.start, lambda: cluster.stopping, cluster.stop)
                serve_until_stopped(gateway, gateway.traffic, settings.server, listener, *hooks)

        cluster.thread = threading.Thread(target=run, daemon=True)
        cluster.thread.start()
        try:
            wait_for(lambda: cluster.loop, "the gateway")
            for _ in range(replicas):
                cluster.add_replica()
            yield cluster
        finally:
            cluster.stopping = True
            cluster.thread.join(PATIENCE_S)
