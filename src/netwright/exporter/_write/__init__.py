"""Stage 4: plans, to a verified file and a report."""
