"""The one typed settings object, and the sources that fill it. Internal."""
