"""Matmul formats. Each knows how to run one matmul."""

__all__: list[str] = []
