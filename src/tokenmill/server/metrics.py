"""GET /metrics, and the sinks that feed outside monitoring."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.config.settings import ServerSettings
from tokenmill.server.access import require_key
from tokenmill.telemetry.exporters.opensearch.shipper import Shipper
from tokenmill.telemetry.exporters.tally import Tally
from tokenmill.types.observation import ObservedModel, TelemetrySink


def attach_exporters(app: Starlette, models: Sequence[ObservedModel], settings: ServerSettings) -> list[TelemetrySink]:
    """Adds /metrics to the app. Hand the sinks to `Telemetry`, which feeds and closes them."""
    tally = Tally([model.info for model in models])
    shipper = Shipper(settings.opensearch, settings.port) if settings.opensearch else None

    def render() -> Response:
        # Imported at the first scrape, to keep prometheus_client out of the start-up time.
        from tokenmill.telemetry.exporters.prometheus import CONTENT_TYPE, render_metrics

        return Response(render_metrics(models, tally, shipper.outbox if shipper else None), media_type=CONTENT_TYPE)

    async def metrics(request: Request) -> Response:
        await require_key(request)
        return await run_in_threadpool(render)

    app.add_route("/metrics", metrics)
    return [tally, shipper] if shipper else [tally]
