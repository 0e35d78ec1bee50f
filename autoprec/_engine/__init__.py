"""The casting engine."""
