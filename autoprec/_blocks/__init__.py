"""Blocks: `autocast`, and the two front ends through which it sees every op."""
