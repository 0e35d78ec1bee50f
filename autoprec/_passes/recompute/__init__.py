"""The last rewrite: cheap ops are narrowed where that is safe, and recomputed, not saved."""
