"""Passes become statistics: every hook, the ledger of what is in `.grad`, and batches."""
