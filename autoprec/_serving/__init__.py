"""Serving: finds how a program reads each parameter, and stores it once in that form."""
