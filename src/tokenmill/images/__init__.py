"""Reads the images that users send. Internal. Pillow is imported when the first image arrives."""
