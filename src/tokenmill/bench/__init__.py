"""Load-tests a server for `tokenmill bench`, as an HTTP client that knows nothing of the engine. It is internal.

`workload` makes prompts, `client` sends one and records its times, `load` decides when to send and at which levels,
`analysis` turns recorded times into figures, and `report` shows them. `results` is the stored format between them.
A level is one amount of load, which is a number of concurrent users, a rate of requests or the speed of a trace.
"""
