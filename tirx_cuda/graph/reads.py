"""Which elements of its inputs a graph reads."""

from collections import defaultdict

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tirx_cuda.graph.graph import Graph
from tirx_cuda.graph.node import Node


def elements_read(graph: Graph, source: Node) -> NDArray[np.bool_]:
    """A flat mask over `source`. A view reads what is read of it, and any other op all of its operands."""
    users = defaultdict(list)
    for node in graph.nodes:
        for operand in node.inputs:
            users[operand].append(node)

    def is_whole(node: Node) -> bool:
        return node in graph.outputs or any(user.op != "view" for user in users[node])

    def mask_of(node: Node) -> NDArray[np.bool_]:
        if is_whole(node):
            return np.ones(node.size, bool)
        mask = np.zeros(node.size, bool)
        for view in (user for user in users[node] if user.size):
            shape, strides, offset = view.attrs
            elements = True if is_whole(view) else mask_of(view).reshape(shape)
            as_strided(mask[offset:], shape, strides)[elements] = True
        return mask

    return mask_of(source)
