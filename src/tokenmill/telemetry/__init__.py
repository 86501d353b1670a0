"""Where the time and the memory went: request records, their history, figures and a diagnosis. Internal."""
