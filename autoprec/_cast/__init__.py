"""The caster: binds each op at once, in the dtype that the safety list gives it."""
