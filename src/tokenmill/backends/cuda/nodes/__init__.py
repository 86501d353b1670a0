"""A class for each kind of op: it loads the op's weights, and launches its kernels when called. Internal."""
