"""Matmul formats. Each knows how to run one matmul."""
