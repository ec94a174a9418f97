"""The `tvm.backends` entry point."""


def load() -> None:
    """Called while `import tvm` runs."""
