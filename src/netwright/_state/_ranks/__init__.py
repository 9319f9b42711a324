"""Dividing the state among the ranks for a save, and among other ranks for a restore."""
