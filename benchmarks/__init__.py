"""Compares autoprec with hand-placed casts. Start with `run.py`."""
