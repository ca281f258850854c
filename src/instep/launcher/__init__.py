"""Starts, watches and ends the ranks of a job. Never imports torch."""
