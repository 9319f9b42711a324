"""The loader. A source plans a pass as seeded tasks, and workers turn them into batches."""
