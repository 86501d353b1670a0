"""One model over several devices: each device's share of the graph, and the stage that runs the shares. Internal.

A share is an ordinary graph, whose Exchange ops send, receive and sum. A rank is its number among the model's shares.
"""
