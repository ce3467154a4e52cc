"""What the programs share: timing, counting, the contestants, and the search for their settings."""
