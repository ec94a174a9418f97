"""From an emulated sample and its SASS to an estimate of time. It knows no kernel by name.

gpus.py      each GPU's rates and latencies
fitted.py    the constants that come from measured kernels; generated
sass.py      a kernel's machine code, by line of PTX
costs.py     what one run of each segment costs a warp
replay.py    a cluster's events in time, which gives its critical path
demand.py    what a launch asks of each unit
model.py     from that to a time: occupancy, waves and overlap
advice.py    what to change, and what it would gain
estimate.py  the result, and its report
"""
