"""Turns a spec and a checkpoint's tensors into a graph of ops, and chooses each matrix's data type. Internal."""
