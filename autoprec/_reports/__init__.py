"""Reports on what ran in which precision, and on what it cost in accuracy."""
