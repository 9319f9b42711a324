"""Capture of a torch module as a float graph."""
