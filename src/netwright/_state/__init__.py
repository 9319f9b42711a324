"""What changes in a run, which rank owns each part, and putting it back. It knows no file."""
