"""One file for each number format."""
