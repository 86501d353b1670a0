"""The language between a model and a backend: weights, the graph of ops, a batch, and the protocol. Internal."""
