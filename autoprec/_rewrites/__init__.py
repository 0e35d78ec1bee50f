"""Rewrites, which change what a program costs and never what it means."""
