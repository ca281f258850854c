"""From what the ranks did, to a verdict, to text. Pure functions."""
