"""Recorded calls become Kronecker factors and tables, a few examples at a time."""
