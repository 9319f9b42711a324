"""`netwright check`: kill and resume a script, and compare it with an unbroken run."""
