"""The HTTP server: routes and wire formats, one package per protocol. Internal; only the routes are public.

`exchange` runs the life of a generation request for every protocol, and `dialect` is what a protocol supplies to it.
The app's state holds `host`, `settings`, `telemetry` and `traffic`.
"""
