"""Orders over a dataset with an index, which can be entered at any position. NumPy only."""
