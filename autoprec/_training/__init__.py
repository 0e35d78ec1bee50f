"""The training step: loss scaling, accumulation and 16-bit weights around any Optax optimizer."""
