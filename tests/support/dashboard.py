"""Opens the dashboard in a browser, and watches it for faults."""

import time
from contextlib import contextmanager

from playwright.sync_api import expect

from support.browser import LAPTOP
from support.server import PATIENCE_S

MARKUP = '<a href="#x">b</a><img src=x>%{y}&amp;'
TICK_MS = 5000  # how often the page asks the server

expect.set_options(timeout=PATIENCE_S * 1000)


@contextmanager
def dashboard(browser, app, view="", *, still_clock=False, **options):
    """Fails if the page throws, logs an error such as a breach of its content policy, or asks any other server.

    With `still_clock`, the page's timers move only when the test calls `page.clock.run_for`.
    """

    def on_console(message):
        # The browser itself logs each refusal and lost connection, which the tests cause on purpose.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(viewport=LAPTOP, **options) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", on_console)
        page.on("request", lambda request: request.url.startswith(app.url) or faults.append(request.url))
        if still_clock:
            page.clock.install(time=time.time() - 2 * PATIENCE_S)
            page.clock.pause_at(time.time())
        page.goto(f"{app.url}/dashboard#{view}")
        yield page
        assert not faults, faults
