"""Delayed FP8 scaling: threads a history of maxima through a traced gradient."""
