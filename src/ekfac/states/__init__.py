"""Algebra only: what each method keeps for a layer, and how it solves with it."""
