"""Serves the dashboard's files. They hold no data and need no key: the page asks `/stats`."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from starlette.requests import Request as RawRequest
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response

from tokenmill.server.failures import HttpError
from tokenmill.server.operation import Operation

_STATIC = Path(__file__).parent / "static"

# These are stated here, since some systems' tables give `.js` a type that browsers refuse for modules.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}

# Plotly adds an empty style element and fills it through the CSS object model. This is the hash of nothing.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_BUNDLED_STYLE_ID = re.compile(rb'document\.getElementById\("([0-9a-f]{64})"\)')
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE} 'report-sample'; "
        "img-src 'self' data:; "  # Plotly 6.0 tests for WebP by loading an inline image.
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # Browsers check the tag each time, so an upgrade shows at once.
}


def page(_: RawRequest) -> Response:
    return HTMLResponse(_page(), headers=_HEADERS)


def page_with_slash(_: RawRequest) -> Response:
    return RedirectResponse("../dashboard")  # The page's addresses are relative, to work under a proxy's prefix.


def asset(raw: RawRequest) -> Response:
    if not (path := _files().get(raw.path_params["name"])):
        raise HttpError(404, "not_found", "The dashboard has no such file.")
    response = FileResponse(path, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix], stat_result=path.stat())
    if raw.headers.get("if-none-match") == response.headers["etag"]:
        return Response(status_code=304, headers=_HEADERS)
    return response


@cache
def _page() -> str:
    """Plotly adds a style sheet for maps unless an element has the sheet's id, which changes with Plotly's version.

    The content policy would block that sheet and log an error. The page draws no map, so it claims the id instead.
    """
    script = _files().get("plotly.min.js")
    ids = _BUNDLED_STYLE_ID.findall(script.read_bytes()) if script else []
    claims = "".join(f'<template id="{each.decode()}"></template>' for each in ids)
    return (_STATIC / "index.html").read_text(encoding="utf-8").replace("</head>", f"{claims}</head>")


@cache
def _files() -> dict[str, Path]:
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}
    plotly = find_spec("plotly")  # Only its script is needed, so it is found without being imported.
    if plotly and plotly.origin:
        files["plotly.min.js"] = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    return files


OPERATIONS = [
    Operation("GET", "/dashboard", "Get the dashboard", page, "open", media_types=("text/html",)),
    Operation("GET", "/dashboard/", "Get the dashboard", page_with_slash, "open", media_types=("text/html",)),
    Operation("GET", "/dashboard/{name}", "Get one of the dashboard's files", asset, "open", media_types=("*/*",)),
]
