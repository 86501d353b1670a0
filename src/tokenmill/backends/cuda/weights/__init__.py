"""Quantises and packs matrices, and holds them on a GPU. Internal."""
