"""The `tirx-cuda` command. Tools are imported inside each command, so `--help` needs neither TVM nor torch.

application.py               shared options and exit codes
commands.py                  `bench`, `ops`, `inspect` and `doctor`
plan.py, run.py, export.py   one command each
emulate.py                   another, which runs a program
tables.py                    their output for people
run_report.py                the progress bar and table of `run`
"""

from tirx_cuda.cli import commands, emulate, export, plan, run  # noqa: F401 - importing one registers it
from tirx_cuda.cli.application import main

__all__ = ["main"]
