"""Telling what a kernel does: from the operators that launched it, or else from its name."""

import re
from collections.abc import Iterable
from functools import lru_cache

from rtp_llm_mori.utils import profiling

ROUTING, EXPERTS, REST = PARTS = ("dispatch and combine", "experts", "rest")
# These count as the rest, but for a collective inside a mixture-of-experts operator.
GATE, COLLECTIVE, UNKNOWN = "gate", "collective", "unknown"
_MARKS = {profiling.DISPATCH: ROUTING, profiling.COMBINE: ROUTING, profiling.EXPERTS: EXPERTS}

MORI = re.compile(
    r"Ep(Dispatch|Combine)|Convert(DispatchOutput|CombineInput)Kernel|LocalExpertCount|^ep_(disp|comb|int)"
)
# Inductor names a kernel after its neighbours too, as in triton_poi_fused_add_moe_forward_0.
_INDUCTOR = r"^triton_(poi|red|per|tem|for|spl)_"
_REDUCTIONS = r"(?i:all_?reduce|all_?gather|reduce_?scatter)"
_GATES = (
    r"(?i:topk_?(gating|softmax|sigmoid|softplus)|(group(ed)?|biased|hash|fused)_?topk|moe_?(softmax|topk|fused_gate)"
    r"|router_(gemm|gate|linear|triton))"
)
_GROUPED = r"group(ed)?_?(gemm(?!a)|mm)"  # Gemma has a grouped norm
# An object's address and a compiled graph's hash can spell anything, such as a2a.
_ARBITRARY = re.compile(r" at 0x[0-9a-f]+|(?<=CompiledFxGraph) \w+")

# In both tables, the first match counts.
_OPERATORS = (
    (REST, _INDUCTOR),
    (EXPERTS, r"^nn\.Module: \w*(FusedMoE|EPMoE|MoERunner|Experts)_\d"),
    (None, r"^nn\.Module: |Model|CausalLM|DecoderLayer"),  # these hold dense layers too
    (GATE, _GATES),
    (COLLECTIVE, r"dcp_a2a"),  # attention's, over a split context
    (ROUTING, r"(?i:all_?to_?all|a2a|deep_?ep|\bmori(_ep)?::|moe_?(comm|dispatch|combine)|^(pplx|uccl|nixl_ep))"),
    (COLLECTIVE, rf"{_REDUCTIONS}|^(nccl|rccl|c10d|_c10d_functional|symm_mem):"),
    (EXPERTS, rf"(?i:(?<![a-z])f?moe|(fused|mega)_?(moe|experts)|experts_quant|{_GROUPED}|matmul_ogs)"),
    (REST, r"^aten::|::.*(?i:attention|attn|mla|linear|norm|rotary|_cache)"),
)
_KERNELS = (
    (REST, _INDUCTOR),
    (ROUTING, MORI.pattern),
    (ROUTING, r"^(pack_(blocks|routes)|unpack_rows|stamp|void_unless_alike|join_slices)$"),  # ours
    (ROUTING, r"^((re)?map_ids|level_ranks|pick_replicas)$"),
    (GATE, r"^choose_experts$"),
    (EXPERTS, r"^(count_segments|sort_pairs|quantize_(rows|to_pairs|inner)|grouped_gemm|sum_slots|expand_rows)$"),
    (EXPERTS, r"^(merge_routes|deliver_results|mark_faults)$"),  # ours, around AITER
    # DeepEP, and its ports and forks, which keep its inner namespaces
    (ROUTING, r"deep_ep|dpsk(::|2)ep|(?<![a-zA-Z])(inter|intra)node(_ll)?(::|\d)|nixl_ep|hybrid_ep|nccl_ep"),
    (ROUTING, r"(uccl|mooncake).{0,40}(dispatch|combine)"),
    # FlashInfer and TensorRT-LLM; Perplexity's two libraries
    (ROUTING, r"(?i:moe_?(a2a|comm|prepare|all_?to_?all))|a2a_(dispatch|combine)|(\b|\d)(dispatch|combine)Kernel"),
    (GATE, rf"{_GATES}|^_topk_forward|^_?top_?k\b|^_(hash_routing|routing_sigmoid_top1|dsv4_topk)"),
    (COLLECTIVE, rf"(?i:[nr]ccl|msccl|shmem|quickreduce|all_?to_?all)|cross_device_reduce|{_REDUCTIONS}"),
    # AITER (fmoe_*, kernel_moe_*gemm, mfma_moe1, MoeSorting*), vLLM and SGLang (fused_moe_kernel, marlin_moe_*), ...
    (EXPERTS, rf"(?i:moe|expert|{_GROUPED})|GroupProblemShape"),
    (EXPERTS, r"^gemm[12]_|^(p0_scatter|p0v2|p1_count|p23|route_maps)_kernel|^_expt_data_|^reduce_grouped"),
    (EXPERTS, r"^_(grouped_)?(gate_up|down)_(gemv_|bf16_|kernel)|_grouped_dequant_gemm|^smallm_(f8_)?p[12]|topk_sum"),
    (EXPERTS, r"^_(dispatch_fill_masked|fill_rows_contiguous)_|masked_slab|m_indices|_swiglu_limit_pad_aware"),
    (EXPERTS, r"sort_(count|cumsum|place_pad|quant|scales)_kernel_impl|scatter_reduce_(kernel_impl|mxfp4_kernel)"),
    # DeepGEMM's grouped forms, and what vLLM and SGLang run around them
    (EXPERTS, r"GemmType(\)|E)[1256]|GemmType::[MK]?Grouped|ep_(scatter|gather)|^batched_triton_kernel"),
    (EXPERTS, r"silu_and_mul_(post_quant|masked)|silu_mul_fp8_quant_deep_gemm|(pre|post)_reorder_|^deepep_"),
    (EXPERTS, r"compute_(src2dst|seg_indptr|masked_m)|fill_gateup_input"),
    # TensorRT-LLM's generated GEMMs, and the helpers of its CUTLASS path
    (EXPERTS, r"^bmm_(Mx|E\dm\d|Bfloat16|Fp16)|expandInputRows|do(Gated)?ActivationKernel|computeStridesTma"),
    # Triton's own library
    (EXPERTS, r"^(_p)?_matmul_(ogs|[NT]{3}_)|^_(finalize_matmul|reduce_grouped|combined_routing|sum_bitmatrix)"),
    (EXPERTS, r"^_(bitmatrix|ragged_tensor)_metadata|^_routing_(memset|compute)"),
    # Dense layers, attention, and the small steps between them
    (REST, r"(?i:gemm|gemv|matmul|marlin|cublas|splitk)|^(nvjet|Cijk)_|at::native|^_ZN2at6native"),
    (REST, r"(?i:attn|attention|mha|mla|flash|paged|rotary|rope|_cache|kv_)|^_fwd_(grouped_)?kernel|::pa_|^pa_"),
    (REST, r"(?i:norm|quant|_and_mul|softmax|sampl|embed|memcpy|memset|conv1d|gated_delta|reduce_segments)|rocclr"),
)


def operator_kind(name: str) -> str | None:
    return _operator_kind(_ARBITRARY.sub("", name))


@lru_cache(maxsize=4096)
def _operator_kind(name: str) -> str | None:
    return _MARKS.get(name) or next((kind for kind, pattern in _OPERATORS if re.search(pattern, name)), None)


def kernel_kind(name: str) -> str:
    bare = name.removesuffix(".kd")  # as ROCm's tracers may give it
    return next((kind for kind, pattern in _KERNELS if re.search(pattern, bare)), UNKNOWN)


def launcher_kind(operators: Iterable[str | None]) -> str | None:
    """From the kinds of the operators around a launch."""
    kinds = set(operators)
    if {EXPERTS, COLLECTIVE} <= kinds:
        return ROUTING
    return next((kind for kind in (ROUTING, GATE, EXPERTS, COLLECTIVE, REST) if kind in kinds), None)


def placed(launcher: str | None, by_name: str) -> str:
    """An engine's one operator holds the gate, the exchange and the experts, which only names tell apart."""
    if launcher == EXPERTS:
        return {ROUTING: ROUTING, COLLECTIVE: ROUTING, GATE: GATE}.get(by_name, EXPERTS)
    return launcher or by_name
