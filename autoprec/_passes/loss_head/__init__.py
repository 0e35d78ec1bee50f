"""Runs a large head and its loss a few rows at a time, so that its logits are never held whole.

`finding` follows what the program does with the logits, `cuts` decides how to divide that work, and
`loops` runs it. `spellings` brings the ways to shift rows and to pick labels into one form.
"""
