"""Turns recorded times into figures, warnings, verdicts and comparisons, with pure functions. It is internal."""
