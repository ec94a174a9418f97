"""Runs `tirx-cuda run` from `.venv`, making that first if need be.

Arguments are passed on. Unless a path comes first, it runs the problems in python/problems.
"""

import os
import sys

import environment

arguments = sys.argv[1:]
if not arguments or arguments[0].startswith("-"):
    arguments.append(str(environment.ROOT / "python" / "problems"))
environment.ensure(dev=False)
os.execv(environment.PYTHON, [environment.PYTHON, "-m", "tirx_cuda", "run", *arguments])
