"""Makes the prompts that are sent, which are synthetic or come from the user's file. This package is internal."""
