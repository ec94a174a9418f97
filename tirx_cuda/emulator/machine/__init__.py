"""The machine that runs decoded instructions.

Many clusters run at once as the rows of a `Batch`: a register is an array of shape (rows, lanes),
with either axis 1 if the value does not vary along it. Rows may take different branches and touch
different global addresses, but must agree on every barrier and shared address; if they do not, the
batch forks. So synchronisation is tracked, and races are sought, once for the whole batch.

kernel.py            a decoded kernel, and what one of its steps may do
geometry.py          the shape of a launch, and the architecture's limits on it
batch.py             the state of a batch of clusters
places.py            the Python, C++ and PTX lines of a step, for faults and profiles
scheduler.py         runs one batch: divergence, reconvergence, waiting
grid.py              runs every batch of a launch
batching.py          which clusters run, and which of them together
progress.py          a long launch's line on the terminal
backlog.py           the clusters that have not started, for cluster launch control
spaces.py            loads, stores and atomics in any state space
buffers.py           the arrays behind global addresses
global_memory.py     global loads, stores and atomics: bounds and sectors
semantics.py         the scope and ordering of an instruction's global accesses
global_races.py      global-memory races
ledger.py            their shadow memory
signals.py           happens-before between clusters
flights.py           global memory that copies in flight are using
coverage.py          the distinct bytes that were accessed
shared_memory.py     shared loads and stores
shared_addresses.py  shared variables, bounds, swizzles
local_memory.py      local loads and stores
sanitizer.py         checks of shared accesses: unwritten bytes, proxy fences, reports of races
footprint.py         the bytes that one shared access covers, and its bank conflicts
tensor_memory.py     Blackwell's tensor memory: allocations, bounds, unwritten cells
tensor_races.py      races in tensor memory
mbarriers.py         mbarrier objects, and the work that completes on them
clocks.py            happens-before within a cluster
flags.py             its part that goes through flags in memory
races.py             shared-memory races
undefined.py         follows undefined values to where they matter
"""
