"""`explain`: reads from a traced program what runs in which precision, and why."""
