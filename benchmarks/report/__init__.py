"""Writes the docs' tables and plots from the raw results."""
