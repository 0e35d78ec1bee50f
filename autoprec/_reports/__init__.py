"""What ran in which precision, and what broke."""

__all__: list[str] = []
