"""Pure functions from recorded times to figures, warnings, verdicts and comparisons. Internal."""
