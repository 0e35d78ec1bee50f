"""Module rules and parameter handling for neural network libraries."""

__all__: list[str] = []
