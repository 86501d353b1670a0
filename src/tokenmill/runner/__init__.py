"""From settings to a loaded runner, and from the scheduler's steps to the backend's batches. Internal."""
