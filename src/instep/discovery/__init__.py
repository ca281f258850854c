"""Where this process stands in a job, read from its environment."""
