"""Models from their folders: whole, as adapters, or with the steps of sentence-transformers."""
