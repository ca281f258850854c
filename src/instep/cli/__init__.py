"""The instep command."""
