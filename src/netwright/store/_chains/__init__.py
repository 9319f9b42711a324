"""Incremental files, which hold only what differs from an earlier one."""
