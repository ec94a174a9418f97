"""An ordinary Triton script, which needs a GPU. With none, run it with `tirx-cuda emulate`."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x + places, columns < width, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + places, weights / tl.sum(weights), columns < width)


x = torch.randn(64, 1000, device="cuda")
y = torch.empty_like(x)
softmax[(64,)](x, y, 1000, BLOCK=1024)
torch.testing.assert_close(y, x.softmax(-1))
print("softmax matches torch on", torch.cuda.get_device_name())
