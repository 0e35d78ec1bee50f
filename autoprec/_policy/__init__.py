"""Policies and the safety list: plain data that the rest of the package reads."""
