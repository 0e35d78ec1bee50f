"""Accumulation inside one step: `batch` deals the rows, and `joining` makes the parts add up."""
