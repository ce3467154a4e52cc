"""Every old saved form, and nothing else. Each becomes today's before the rest sees it."""
