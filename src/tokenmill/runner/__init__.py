"""From settings to a loaded stage, and from the scheduler's steps to the backend's batches. Internal."""
