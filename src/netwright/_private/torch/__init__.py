"""The private names of PyTorch, by the part of it that they belong to.

Those of heavy modules are imported where they are used.
"""
