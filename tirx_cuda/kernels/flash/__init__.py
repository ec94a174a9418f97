"""Flash attention, forward.

api.py      `attention`: checks its arguments, and gives the launches that they need
config.py   tile shapes: the default for a problem, and the autotuner's candidates
spec.py     one specialisation, and the parameters that both templates take
softmax.py  the running softmax that both keep in registers
ampere.py   the `mma.sync` template, for sm_80 and later, and the merge of a split cache
hopper.py   the wgmma template, for sm_90a
"""
