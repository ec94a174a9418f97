"""Runs the tests from `.venv`, making that first if need be. Arguments are passed on to pytest."""

import os
import sys

import environment

environment.ensure(dev=True)
os.chdir(environment.ROOT)
workers = min(os.cpu_count() or 1, 8)  # each holds its own torch and TVM
os.execv(environment.PYTHON, [environment.PYTHON, "-m", "pytest", "-q", f"-n={workers}", *sys.argv[1:]])
