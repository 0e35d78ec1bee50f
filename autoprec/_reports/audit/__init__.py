"""`audit`: runs a function under a policy and in float32, and says what to change."""
