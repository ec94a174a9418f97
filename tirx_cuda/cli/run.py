"""`tirx-cuda run`."""
