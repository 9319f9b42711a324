"""Local files and URLs: atomic writes, locks, listing, and telling kinds of file apart."""
