"""Stage 3: a float graph, batches, schemes and a budget, to plans. It knows no scheme by name."""
