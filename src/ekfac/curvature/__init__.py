"""After training: a sweep over a loader, and the snapshot to compute with."""
