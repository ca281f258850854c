"""The data-parallel engine."""
