"""How matrices are quantised, packed and held on a GPU. Internal."""
