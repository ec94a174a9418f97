"""`tirx-cuda export`."""
