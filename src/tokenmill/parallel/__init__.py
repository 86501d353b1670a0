"""One model over several devices: each device's shard of the graph, and the runner that runs the shards. Internal.

A shard is an ordinary graph, whose Collective ops send, receive and sum. A rank is its number among the model's shards.
"""
