"""Runs `tirx-cuda bench` from `.venv`, making that first if need be. Arguments are passed on."""

import os
import sys

import environment

environment.ensure(dev=False)
os.execv(environment.PYTHON, [environment.PYTHON, "-m", "tirx_cuda", "bench", *sys.argv[1:]])
