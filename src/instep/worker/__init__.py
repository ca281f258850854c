"""What runs in a rank round the user's program: warm start, failure and stack capture."""
