"""Control-flow analyses over a graph given as `successors[node]`, with node 0 the start."""

from collections.abc import Callable, Container, Iterable, Sequence

Graph = Sequence[Sequence[int]]


def _postorder(start: int, edges: Callable[[int], Iterable[int]], unseen: set[int]) -> list[int]:
    """Depth-first from `start` through the nodes of `unseen`, which are removed from it."""
    unseen.discard(start)
    order, stack = [], [(start, iter(edges(start)))]
    while stack:
        node, rest = stack[-1]
        for other in rest:
            if other in unseen:
                unseen.remove(other)
                stack.append((other, iter(edges(other))))
                break
        else:
            order.append(node)
            stack.pop()
    return order


def _predecessors(successors: Graph) -> list[list[int]]:
    predecessors: list[list[int]] = [[] for _ in successors]
    for node, targets in enumerate(successors):
        for target in targets:
            predecessors[target].append(node)
    return predecessors


def reachable(successors: Graph, start: int) -> Container[int]:
    return set(_postorder(start, successors.__getitem__, set(range(len(successors)))))


def convergence_order(successors: Graph) -> list[int]:
    """The reachable nodes, with each join after its branches and each loop before its exits.

    Always running the threads that are earliest in this order reconverges them where the hardware
    does, wherever the compiler happened to place a block. It is a weak topological order
    (Bourdoncle, 1993), found by splitting strongly connected components at their heads.
    """
    predecessors = _predecessors(successors)
    order: list[int] = []
    work = [(0, set(range(len(successors))))]
    while work:
        head, members = work.pop()
        order.append(head)
        if len(members) == 1:
            continue
        rest = _postorder(head, lambda node: reversed(successors[node]), members)[:-1]
        unseen = set(rest)
        components = [
            (node, set(_postorder(node, predecessors.__getitem__, unseen)))
            for node in reversed(rest)
            if node in unseen
        ]
        work += reversed(components)
    return order


def live_registers(successors: Graph, reads: Sequence[int], overwrites: Sequence[int]) -> list[int]:
    """For each node, the registers that some path from it reads before overwriting. Sets are bit masks."""
    live = [0] * len(successors)
    changed = True
    while changed:
        changed = False
        for node in reversed(range(len(successors))):
            after = 0
            for successor in successors[node]:
                after |= live[successor]
            before = after & ~overwrites[node] | reads[node]
            if before != live[node]:
                live[node], changed = before, True
    return live
