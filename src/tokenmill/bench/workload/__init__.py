"""Makes the requests, which are synthetic or come from the user's prompts or trace. This package is internal."""
