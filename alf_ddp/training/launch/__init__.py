"""From settings to running workers: the checks, the job, and what each worker does."""
