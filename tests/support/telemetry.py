"""Hand-made models and request records, whose every figure a test knows in advance."""

import itertools
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import uvicorn

from support.server import wait_for
from tokenmill.config.settings import ServerSettings, Settings
from tokenmill.llm.registry import ModelRegistry
from tokenmill.server.app import create_app, create_monitor
from tokenmill.telemetry.timings import RunningTimings
from tokenmill.telemetry.uplink import Dispatch
from tokenmill.types.observation import SEARCH_STEPS, EngineSnapshot, ModelInfo, RequestRecord, RetrievalRecord
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

_numbers = itertools.count()


@dataclass
class StillModel:
    info: ModelInfo
    state: EngineSnapshot = field(default_factory=EngineSnapshot)

    def snapshot(self):
        return self.state


def still_model(name="mill", **overrides):
    facts = {
        "family": "llama", "parameters": 10**6, "weights": "Q8", "kv_cache": "F16", "device": "cpu",
        "hardware": "Some processor", "instruction_set": "avx2", "threads": 2, "vocab_size": 1000,
        "max_context": 2048, "max_concurrent": 4, "max_queue": 8, "block_tokens": 16, "kv_cache_tokens": 4096,
        "swap_tokens": 0, "weight_bytes": 10**6, "kv_bytes_per_token": 100, "read_bytes_per_s": 10e9,
        "load_s": 0.5, "warm_up_s": 0.25,
    }  # fmt: skip
    return StillModel(ModelInfo(name=name, **facts | overrides))


def finished_request(
    *, ago_s=10.0, receive_s=0.0, queue_s=0.0, image_s=0.0, prefill_s=0.1, gaps_s=(0.01,), start_unix=None, **overrides
):
    """A request that started `ago_s` ago, or at `start_unix`, and spent its time exactly as told."""
    scheduled = receive_s + queue_s
    tokens = list(itertools.accumulate(gaps_s, initial=scheduled + image_s + prefill_s))
    timeline = Timeline(
        started=0.0,
        started_unix=time.time() - ago_s if start_unix is None else start_unix,
        received=receive_s,
        queued=receive_s,
        scheduled=scheduled,
        image_encoding_s=image_s,
        tokens=tokens,
        post_processed=tokens[-1],
        sent=tokens[-1],
    )
    fields = {
        "id": f"request-{next(_numbers)}", "model_name": "mill", "route": "/v1/completions", "stream": False,
        "status": 200, "outcome": "ok", "timeline": timeline, "finish_reason": "stop",
        "params": SamplingParams(temperature=0), "prompt_tokens": 10, "output_tokens": len(tokens), "concurrency": 1,
    }  # fmt: skip
    return RequestRecord(**fields | overrides)


def answer_from_documents(seconds, running=None, **sizes):
    """A `retrieval` for a request, whose steps took these seconds. `running` holds the answers before it."""
    sums = {"index_and_retrieve": sum(seconds.get(step, 0) for step in SEARCH_STEPS), "overall": sum(seconds.values())}
    timings = (running or RunningTimings()).add("mill", seconds | sums)
    return RetrievalRecord(timings=timings, **{"num_hits": 5, "chunk_size": 256, "chunks_used": 5} | sizes)


def dispatch(replica, *events, **state):
    """What a replica that serves "mill" in this state would send."""
    models = ((still_model(replica=replica).info, EngineSnapshot(**state)),)
    return Dispatch(replica, models, tuple(replace(event, replica=replica) for event in events))


@contextmanager
def app_without_engine(*models, port=0, **server_settings):
    """The real app on a loopback port, over hand-made models. Gives its `url`, `port`, `models` and `telemetry`.

    Without models it is a cluster's monitor.
    """
    host = SimpleNamespace(models=ModelRegistry(*models))
    settings = Settings(models=(), server=ServerSettings(**server_settings))
    app = create_app(host, settings) if models else create_monitor(settings)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    with closing(app.state.telemetry) as telemetry, socket.create_server(("127.0.0.1", port)) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started, "the app to start")
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, models=host.models, telemetry=telemetry)
        finally:
            server.should_exit = True
            thread.join()
