"""Recorded calls become Kronecker factors and squared gradients."""
