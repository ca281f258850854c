"""Measurements of instep beside its peers."""
