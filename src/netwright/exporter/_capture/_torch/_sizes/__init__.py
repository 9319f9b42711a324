"""Dynamic axes, the guards that tracing makes on them, and the branches that keep those."""
