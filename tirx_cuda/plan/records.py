"""The fields of a plan, as its JSON has them. An id of an op or a value is its place in the plan's graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

ClusterKind = Literal["elementwise", "dot_epilogue", "reduction_input", "row_pipeline", "flash_attention"]
WorkKind = Literal[
    "elementwise_single", "shape", "dot_general", "reduction", "iterate", "scan",
    "elementwise_fusion", "row_pipeline", "flash_attention", "kernel_call",
]  # fmt: skip

FUSION_KINDS = ("elementwise_fusion", "row_pipeline", "flash_attention")
CLUSTER_OF: dict[WorkKind, ClusterKind] = {
    "elementwise_fusion": "elementwise",
    "dot_general": "dot_epilogue",
    "reduction": "reduction_input",
    "row_pipeline": "row_pipeline",
    "flash_attention": "flash_attention",
}


@dataclass(frozen=True)
class Cluster:
    ops: tuple[int, ...]
    kind: ClusterKind


@dataclass(frozen=True)
class Fusion:
    clusters: tuple[Cluster, ...]
    elided: tuple[int, ...]  # ops with no work item: those that use them compute them again
    fused_op_count: int
    max_cluster_len: int


@dataclass(frozen=True)
class Resources:
    element_count: int
    element_size: int
    op_count: int
    external_input_value_count: int  # values read from memory
    external_operand_count: int  # operands that come from outside the item
    chain_operand_count: int  # operands that come from its own ops
    static_read_bytes: int  # each distinct element once
    static_write_bytes: int
    static_total_bytes: int
    estimated_element_ops: int
    static_bytes_complete: bool  # false if the data decides the traffic
    element_ops_per_kib: float  # 0 for no bytes


@dataclass(frozen=True)
class Buffer:
    dtype: str
    element_count: int
    input: int | None  # the input whose memory it is


@dataclass(frozen=True)
class Write:
    value: int
    buffer: int


@dataclass(frozen=True)
class WorkItem:
    id: int
    kind: WorkKind
    root: int  # the op that decides its kind
    ops: tuple[int, ...]
    output_value: int  # the last that it writes
    dtype: str
    rank: int
    element_count: int
    resources: Resources
    reads: tuple[int, ...]
    writes: tuple[Write, ...]


@dataclass(frozen=True)
class Schedule:
    work_items: tuple[WorkItem, ...]  # in the order in which they run
    single_work_count: int
    fusion_work_count: int
    kernel_call_work_count: int
    scheduled_op_count: int
    total_static_elements: int
    buffers: tuple[Buffer, ...]
