from contextlib import ExitStack, closing

import pytest

from support.telemetry import still_model
from tokenmill.config.settings import ServerSettings
from tokenmill.telemetry import Telemetry


@pytest.fixture
def start_telemetry():
    """Starts a Telemetry that is closed with the test. Without models it watches one called "mill"."""
    with ExitStack() as stack:

        def start(*models, **settings):
            return stack.enter_context(closing(Telemetry(models or [still_model()], ServerSettings(**settings))))

        yield start
