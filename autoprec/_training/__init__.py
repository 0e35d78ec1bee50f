"""Loss scaling, accumulation and 16-bit weights."""

__all__: list[str] = []
