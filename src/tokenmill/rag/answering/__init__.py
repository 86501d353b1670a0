"""From a question and its sources to a prompt that fits the model, with every step timed. Internal."""
