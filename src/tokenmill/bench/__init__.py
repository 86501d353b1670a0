"""The load tester behind `tokenmill bench`: an HTTP client that knows nothing of the engine. Internal.

`workload` makes prompts, `client` sends one and records its times, `load` decides when to send and at which levels,
`analysis` turns recorded times into figures, and `report` shows them. `results` is the stored format between them.
"""
