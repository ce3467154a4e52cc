"""One program for each measurement. Each has `--help`, and the JSON files hold recorded counts."""
