"""Warnings and notes for the user. They quote names from other people's files."""

import logging
import sys

log = logging.getLogger(__package__)


def printable(text: str) -> str:
    """Spells out control characters, with which a name could redraw a terminal, and those it lacks."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
