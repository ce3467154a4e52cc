"""Every hook, the log of the passes that are in `.grad`, and the collector that owns both."""
