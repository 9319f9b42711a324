"""The user's classes that archives store by their fields, and that a run restores in place."""

BY_FIELDS: set[type] = set()
