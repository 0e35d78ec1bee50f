"""Blocks: `autocast`, and the trace through which it sees every op."""
