"""Sharded, resumable data loading."""
