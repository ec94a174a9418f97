"""Holding an intrinsic to its reference, on every architecture that it claims.

api.py      `check_intrinsic`
targets.py  one scenario on many architectures
cases.py    the specialisations to try
trials.py   their operands and results, in one arena
kernel.py   a kernel that makes their calls
costs.py    the SASS instructions of a call
harness.py  all of that as one scenario
values.py   the values of each type that find mistakes
samples.py  those values combined into operands
compare.py  results against a reference's, within its error
library/    the references and scenarios of our own intrinsics
"""

from tirx_cuda import _plugin

_plugin.load()
