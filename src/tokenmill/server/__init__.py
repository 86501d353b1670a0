"""The HTTP server. It is internal; only the routes are public.

`routes` lists every operation. `http_request` runs a request to a model from its first byte to its record, and
`dialect` is what a protocol supplies for that. Each folder in `protocols` only translates, and `wire` holds the formats
that several of them share.

The app's state holds `host`, `settings`, `operations`, `retrieval`, `telemetry` and `traffic`.
"""
