"""The bytes of one file: its header and checksums, and the memory that its entries hold."""
