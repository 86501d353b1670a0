"""The step loop: one thread that takes turns among the models' batchers. Internal."""
