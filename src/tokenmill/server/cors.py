"""Lets web pages from the origins that the operator names call the server."""

from collections.abc import Collection

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send


class CrossOrigin:
    """Wraps the whole app, so that a page can read errors too, whether they are a route's or the gateway's.

    This only tells the browser what it may show to the page. The routes make their own checks of access, and a page
    from another origin never counts as a local client. Cookies mean nothing here, so none are allowed.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._plain_app = self._app = app
        self.allow(origins)

    def allow(self, origins: Collection[str]) -> None:
        """Puts these origins in place of the present ones."""
        if not origins:
            self._app = self._plain_app
            return
        self._app = CORSMiddleware(
            self._plain_app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],  # Each client library sends headers of its own, such as `x-stainless-lang`.
            allow_private_network=True,  # Chrome asks for this before a public page may call a private address.
            expose_headers=["*"],  # Pages need the request's id and the rate limits, and no header holds a secret.
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
