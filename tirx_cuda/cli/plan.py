"""`tirx-cuda plan`."""
