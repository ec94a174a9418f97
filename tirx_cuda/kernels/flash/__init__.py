"""Flash attention. It is one algorithm, with pieces for the keys' source, the tiles to visit and the scores.

api.py       `attention`, on dense tensors
serving.py   `ragged_attention`, `paged_attention` and `mla_attention`
call.py      one checked call of any of those, and the launches that it needs
config.py    tile shapes: the default for a problem, and the autotuner's candidates
spec.py      one specialisation, and its parameters
work.py      the tiles of queries that a block takes
visits.py    the tiles of keys that each of those visits
loading.py   the way of queries, keys and values into shared memory
scores.py    soft caps, masks and users' functions
softmax.py   the online softmax
products.py  the loop over keys: by consumers, or on Blackwell with a multiplier
kernel.py    the kernel that joins those
merge.py     the kernel that merges split keys
"""
