"""Telling from a kernel's name what it does. A replayed graph gives no other sign."""

import re

from rtp_llm_mori.utils import profiling

ROUTING, EXPERTS, REST = PARTS = ("dispatch and combine", "experts", "rest")
MARKS = {profiling.DISPATCH: ROUTING, profiling.COMBINE: ROUTING, profiling.EXPERTS: EXPERTS}

MORI = re.compile(
    r"Ep(Dispatch|Combine)|Convert(DispatchOutput|CombineInput)Kernel|LocalExpertCount|^ep_(disp|comb|int)"
)
COLLECTIVE = re.compile(r"[nr]ccl|msccl", re.IGNORECASE)

# The first match counts.
_PATTERNS = (
    (ROUTING, MORI.pattern),
    (ROUTING, r"^(remap_ids|pack_blocks)$"),  # ours
    (ROUTING, r"deep_ep|(?i:moe_?a2a|moe_?comm)"),  # DeepEP; TensorRT-LLM and FlashInfer
    (
        EXPERTS,
        r"^(count_segments|sort_pairs|quantize_(rows|to_pairs|inner)|grouped_gemm|sum_slots|expand_rows)$",
    ),  # ours
    (EXPERTS, r"^(merge_routes|deliver_results)$"),  # ours, around AITER
    (REST, r"moeSoftmax|moeTopK|moe_fused_gate|(?i:topk_?gating|grouped_topk)"),  # the gate is the model's
    # AITER (fmoe_*, kernel_moe_*gemm, mfma_moe1, MoeSorting*), vLLM and SGLang (fused_moe_kernel, moe_align_*), ...
    (EXPERTS, r"(?i:moe)|count_and_sort_expert_tokens|GroupProblemShape|_matmul_ogs|(?i:grouped_?(gemm|mm))"),
    (EXPERTS, r"sort_(count|cumsum|place_pad|quant|scales)_kernel_impl|scatter_reduce_(kernel_impl|mxfp4_kernel)"),
)


def part_of(name: str) -> str:
    bare = name.removesuffix(".kd")  # as ROCm's tracer may give it
    return next((part for part, pattern in _PATTERNS if re.search(pattern, bare)), REST)
