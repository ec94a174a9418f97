"""The `tirx-cuda` command. Tools are imported inside each command, so `--help` needs neither TVM nor torch.

commands.py  arguments and exit codes
tables.py    output for people
"""

from tirx_cuda.cli.commands import main

__all__ = ["main"]
