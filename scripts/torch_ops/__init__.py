"""The torch ops that we claim, checked with torch's own OpInfo samples.

claims.py    the list, and what is refused
samples.py   runs one op's samples
page.py      writes docs/torch-ops.md
__main__.py  runs every sample of every op
"""
