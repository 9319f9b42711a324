"""The ranks of a run: who they are, their collectives, and sums in a fixed order."""
