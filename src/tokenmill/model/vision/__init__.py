"""Turns an image into the features that a decoder reads in place of token embeddings."""

from tokenmill.model.vision.encoding import ImageEncoding, LoadedTower
from tokenmill.model.vision.layout import ImageLayout, Pixels
from tokenmill.model.vision.tower import Tower, has_tower, open_tower

__all__ = ["ImageEncoding", "ImageLayout", "LoadedTower", "Pixels", "Tower", "has_tower", "open_tower"]
