"""Rewrites that change how a runtime runs a file, and not what it computes."""
