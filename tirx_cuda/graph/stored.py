"""A graph as JSON values, which a plan's file holds. It keeps no data, and only the name of a user's code."""

from typing import Any

from tirx_cuda.errors import GraphError
from tirx_cuda.graph.graph import Graph, Structure
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, Opaque, value_of
from tirx_cuda.graph.rules import declared

_TYPE = ([int], str)
_FORMS: dict[str, Any] = {  # of the attributes of each op that has any
    "input": (*_TYPE, bool), "scalar": ((), str), "const": ((), str, str), "arange": _TYPE,
    "cast": str, "bitcast": str, "matmul": str, "check": (bool, str), "intrinsic": (Opaque, str),
    "view": Layout, "set": Layout, "cat": int, "partial": (str, int), "scatter": (Layout, bool),
    "iterate": ([_TYPE], Structure, [int], int), "kernel_call": ([_TYPE], Opaque, [int]), "result": int,
}  # fmt: skip


def encode(graph: Graph) -> dict[str, Any]:
    records, outputs = graph.structure
    nodes = [
        {"op": op, "inputs": inputs, "attrs": _encode_attrs(attrs), "shape": node.shape, "dtype": node.dtype}
        for (op, inputs, attrs), node in zip(records, graph.nodes, strict=True)
    ]
    return {"nodes": nodes, "outputs": outputs}


def _encode_attrs(attrs: Any) -> Any:
    if isinstance(attrs, Structure):
        return {"graph": encode(Graph.of(attrs))}
    if isinstance(attrs, Layout):
        return attrs._asdict()
    if isinstance(attrs, Opaque):
        return {"name": attrs.name}
    return [_encode_attrs(part) for part in attrs] if isinstance(attrs, tuple) else attrs


def decode(data: Any) -> Graph:
    """Every node is checked again, since the data may be anything. Raises `GraphError`."""
    try:
        return _graph(data)
    except GraphError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise GraphError(repr(error)) from None


def _graph(data: Any) -> Graph:
    records = [(node["op"], tuple(node["inputs"]), _decode_attrs(node["attrs"])) for node in data["nodes"]]
    for number, (op, inputs, attrs) in enumerate([*records, ("copy", data["outputs"], None)]):
        if op not in OPS or not all(type(i) is int and 0 <= i < number for i in inputs):
            raise GraphError(f"node {number} has an unknown op, or inputs that do not come before it")
        if not _has_form(attrs, _FORMS.get(op, type(None))) or (inputs and OPS[op].rule is declared):
            raise GraphError(f"node {number} has attributes or inputs that {op} does not take")
    graph = Graph.of(Structure(tuple(records), tuple(data["outputs"])))
    for number, (node, given) in enumerate(zip(graph.nodes, data["nodes"], strict=True)):
        if [list(node.shape), node.dtype] != [given["shape"], given["dtype"]]:
            raise GraphError(f"node {number} is {node}, whatever the file says")
        if node.op == "const" and not isinstance(value_of(node), int | float):
            raise GraphError(f"node {number} is not a number")
        if node.op == "iterate" and not _body_fits(node):
            raise GraphError(f"node {number} has a body that does not fit its inputs and results")
    return graph


def _has_form(value: Any, form: Any) -> bool:
    """A form is a type, a tuple of forms, or a list of the one form of any number of parts."""
    if form is Layout:
        return isinstance(value, Layout) and _has_form(tuple(value), ([int], [int], int))
    if form is Opaque:
        return isinstance(value, Opaque) and type(value.name) is str
    if isinstance(form, type) or type(value) is not tuple:
        return type(value) is form
    forms = form * len(value) if isinstance(form, list) else form
    return len(value) == len(forms) and all(map(_has_form, value, forms))


def _body_fits(loop: Node) -> bool:
    types, structure, sources, _ = loop.attrs
    body = Graph.of(structure)
    own = [(x.shape, x.dtype) for x in (*body.arguments, *body.outputs[:-1])]
    return own == [*((loop.inputs[i].shape, loop.inputs[i].dtype) for i in sources), *types]


def _decode_attrs(attrs: Any) -> Any:
    if isinstance(attrs, list):
        return tuple(map(_decode_attrs, attrs))
    if not isinstance(attrs, dict):
        return attrs
    if "graph" in attrs:
        return _graph(attrs["graph"]).structure
    return (
        Opaque(attrs["name"])
        if "name" in attrs
        else Layout(*(_decode_attrs(attrs[f]) for f in Layout._fields))
    )
