"""The trace command, on traces whose shares are known."""

import ast
import gzip
import json
import re
import tracemalloc
from argparse import Namespace
from pathlib import Path

import pytest

import rtp_llm_mori
from rtp_llm_mori.cli import trace
from rtp_llm_mori.tools.trace.classify import COLLECTIVE, EXPERTS, GATE, REST, ROUTING, UNKNOWN, kernel_kind
from tests.mori.double import WHEEL, needs_wheel

GATHER = "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def event(cat, name, ts, dur, tid=7, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": tid, "ts": ts, "dur": dur, "args": args}


def launched(name, at, dur, by="cudaLaunchKernel", thread=1):
    """The kernel runs long after its launch, and comes first in the file."""
    return [
        event("kernel", name, 1000 * at, dur, correlation=at),
        event("cuda_runtime", by, at, 1, thread, correlation=at),
    ]


ON_MORI = [
    *launched("EpDispatchIntraNodeKernel_fp8_fnuz", 1, 10, "hipGraphLaunch"),
    *launched("void ck::kernel_moe_gemm<ck::GridwiseMoeGemmBlockScale<>>()", 2, 50, "hipGraphLaunch"),
    *launched("EpCombineIntraNodeKernel_bf16_p2p", 3, 15, "hipModuleLaunchKernel"),
    *launched("Cijk_Alik_Bljk_BBS_BH", 4, 25, "hipModuleLaunchKernel"),
    event("gpu_user_annotation", "rtp_llm_mori.dispatch", 1000, 10),
    event("cpu_op", "fused_moe", 0, 9999, 2),
    {"ph": "M", "name": "process_name"},
]


@pytest.fixture
def report(tmp_path, capsys):
    def report(content):
        path = tmp_path / "trace.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps({"traceEvents": content}).encode())
        assert trace.run(Namespace(file=path, model="MODEL")) == 0
        return capsys.readouterr().out

    return report


def percents(text):
    return [float(share) for share in re.findall(r"([\d.]+)% +[\d.]+ ms", text)]


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode().replace(b"Cijk", b"Cijk\xff"),
    ],
)
def test_another_engines_trace_with_graph_replays(report, saved):
    text = report(saved(json.dumps({"distributedInfo": {"world_size": 8}, "traceEvents": ON_MORI}, indent=1)))
    assert percents(text) == [25, 50, 25] and "4 kernels and copies, 2 from graphs" in text
    assert "rtp-llm-mori tune --model MODEL --ep_size 8 --use_mori_ep --out" in text


def test_a_real_trace_of_one_eager_step_and_two_replays(report):
    """From an H200. The experts span 80.7, 80.6 and 80.1 us, in kernels that overlap; the dense ones take 19.7."""
    text = report(Path(__file__).with_name("h200.json.gz").read_bytes())
    assert percents(text) == [0, 92.5, 7.5] and "0.261 ms of GPU time in 18 kernels and copies, 12 from graphs" in text


def test_a_bare_list_of_events_is_a_trace_too(report):
    assert percents(report(json.dumps(ON_MORI).encode())) == [25, 50, 25]


def test_marks_place_collectives_and_plain_kernels(report):
    events = [
        *launched(GATHER, 11, 10),
        *launched("ncclDevKernel_AllReduce_Sum_bf16", 12, 30, thread=2),
        *launched("nvjet_tst_128x128", 21, 40),
        *launched("nvjet_tst_128x128", 31, 5),
        *launched(GATHER, 41, 15, "cudaGraphLaunch"),
        event("user_annotation", "rtp_llm_mori.dispatch", 10, 5, 1),
        event("user_annotation", "nccl:all_gather", 10.5, 2, 1),
        event("user_annotation", "rtp_llm_mori.experts", 20, 5, 1),
    ]
    text = report(events)
    assert percents(text) == [25, 40, 35] and "30.0% in unmarked collectives" in text
    assert "--use_mori_ep" not in text


def test_the_operator_counts_before_the_name(report):
    events = [
        event("cpu_op", "vllm::moe_forward", 10, 20, 1),
        *launched("void vllm::moe::topkGatingSoftmax<8>()", 11, 2),
        *launched(GATHER, 12, 10),
        *launched("kernel_17", 13, 30),
        event("cpu_op", "aten::mm", 14, 1, 1),
        *launched("nvjet_tst_128x128", 14, 10),
        event("cpu_op", "vllm::all_reduce", 15, 1, 1),
        *launched("kernel_18", 15, 5),
        event("cpu_op", "aten::linear", 40, 2, 1),
        *launched("a_dense_grouped_gemm", 41, 20),
        event("python_function", "sglang/models/qwen3_moe.py(12): forward", 0, 99, 1),
        event("python_function", "nn.Module: Qwen3MoeModel_0", 0, 99, 1),
        *launched("kernel_19", 45, 3),
        event("python_function", "nn.Module: FusedMoE_3", 50, 5, 1),
        *launched("kernel_20", 51, 5),
        *launched("kernel_17", 61, 15, "hipGraphLaunch"),
    ]
    text = report(events)
    assert percents(text) == [15, 60, 25] and "unknown" not in text and "unmarked" not in text


@pytest.mark.parametrize(
    "operator",
    [
        "<built-in method linear of type object at 0x7fa2a9f1ddf0>",
        "## Call CompiledFxGraph f5moe7xa2aqk ##",
        "_C::direct_dcp_a2a_lse_reduce",
    ],
)
def test_an_operator_that_only_spells_a_keyword_is_not_the_layers(report, operator):
    assert percents(report([event("python_function", operator, 0, 9, 1), *launched("Cijk_Alik", 1, 5)])) == [0, 0, 100]


@pytest.mark.parametrize(
    "operator", ["_C::cutlass_fp4_group_mm", "_C::scaled_fp4_experts_quant", "nn.Module: MoERunner_2"]
)
def test_the_engines_other_expert_operators_are_known(report, operator):
    assert percents(report([event("cpu_op", operator, 0, 9, 1), *launched("Cijk_Alik", 1, 5)])) == [0, 100, 0]


def test_much_time_in_unknown_kernels_is_said(report):
    text = report([*launched("fused_moe_kernel", 1, 6), *launched("Cijk_Alik", 2, 50), *launched("new\x1b[2J", 3, 44)])
    assert percents(text) == [0, 6, 94] and "44.0% in unknown kernels" in text and "\x1b" not in text


def rocprof(*runs):
    names = ["aiter::fmoe_bf16_g1u1", "EpDispatchIntraNodeKernel_bf16", "_gemm_a8w8_kernel"]
    symbols = [{"kernel_id": n, "kernel_name": "_Z1k.kd", "formatted_kernel_name": it} for n, it in enumerate(names)]
    records = [
        {"start_timestamp": start, "end_timestamp": end, "dispatch_info": {"kernel_id": n, "queue_id": {"handle": 1}}}
        for n, (start, end) in enumerate(runs)
    ]
    tables = {"kernel_dispatch": records, "memory_copy": [{"start_timestamp": 0, "end_timestamp": 5000}]}
    return json.dumps({"rocprofiler-sdk-tool": [{"kernel_symbols": symbols, "buffer_records": tables}]}).encode()


def test_rocprofv3s_json(report):
    text = report(rocprof((1000, 61000), (70000, 85000), (90000, 110000)))
    assert percents(text) == [15, 60, 25] and "0.100 ms of GPU time in 4 kernels" in text and "--use_mori_ep" in text


def test_brackets_and_quotes_in_names_are_no_nesting(report):
    assert percents(report([event("kernel", 'moe[{"\\' * 30000, at, 1) for at in range(3)])) == [0, 100, 0]


def test_kernels_that_overlap_on_one_stream_count_once(report):
    events = [event("kernel", "gemm", 0, 50), event("kernel", "sort_pairs", 10, 90), event("kernel", "gemm", 0, 100, 8)]
    assert percents(report(events)) == [0, 25, 75]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short, or is not JSON"),
        (json.dumps({"traceEvents": ON_MORI}).encode()[:500], "cut short"),
        (gzip.compress(json.dumps({"traceEvents": ON_MORI}).encode())[:-20], "cut short"),
        (b'{"a": 1}', "no GPU kernels"),
        ([event("cpu_op", "aten::mm", 0, 5)], "no GPU kernels"),
        ([3], "event 1 is not an object"),
        ([event("kernel", "gemm", 0, None)], "numbers for ts and dur"),
        ([event("kernel", "gemm", 0, "nan")], "numbers for ts and dur"),
        ([event("kernel", "gemm", "inf", 1)], "numbers for ts and dur"),
        ([event("kernel", "gemm", 0, -1)], "numbers for ts and dur"),
        ([event("kernel", "gemm", 0, 10**400)], "numbers for ts and dur"),
        ([event("kernel", "gemm", 0, float("nan"))], "is not JSON"),
        (b'[{"ts": 1e99999999999999999999}]', "is not JSON"),
        (rocprof((5, "nan")), "numbers for kernel_id"),
        (b'{"traceEvents":' + b"[" * 10**5, "nests more than 64 deep"),
        (b'{"other":' + b'{"a":' * 10**5, "nests more than 64 deep"),
        (gzip.compress(b'[{"name": "' + b" " * 17 * 2**20, 1), "an event of over 16 MiB"),
    ],
    ids=range(17),
)
def test_what_is_no_gpu_trace_is_a_clear_error(report, content, message):
    with pytest.raises(ValueError, match=message):
        report(content)


def test_a_long_trace_is_not_held_in_memory(report):
    events = [part for at in range(6000) for part in launched("fused_moe_kernel" + "_" * 1000, at, 1)]
    content = json.dumps(events).encode()
    report(ON_MORI)  # imports
    tracemalloc.start()
    text = report(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "6000 kernels" in text and peak < len(content) / 5


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("aiter::fmoe_bf16_blockscaleFp8_g1u1_vs_silu_1tg_32x256", EXPERTS),
        ("void ck_tile::kentry<2, ck_tile::MoeSortingKernel<>>()", EXPERTS),
        ("mfma_moe1_silu_mul_afp4_wfp4_bf16", EXPERTS),
        ("grouped_gemm.kd", EXPERTS),
        ("void vllm::moe::moe_align_block_size_kernel<int>()", EXPERTS),
        ("void vllm::moe::topkGatingSoftmax<8>()", GATE),
        ("void aiter::grouped_topk_opt_sort_kernel<float>()", GATE),
        ("void deep_ep::internode_ll::dispatch<true, 3, 10, 7168>()", ROUTING),
        ("moeA2ACombineKernel", ROUTING),
        ("ep_dispatch_0", ROUTING),
        ("void dpsk::ep::internode::cached_notify<false>(int4*)", ROUTING),
        ("_ZN4uccl12internode_ll8dispatchILb1EEEvPv", ROUTING),
        ("void primus_turbo::deep_ep::intranode::combine<8>()", ROUTING),
        ("void (anonymous namespace)::dispatchKernel<10u, true, true>(int*)", ROUTING),
        ("void a2a_combine_recv_kernel<8>()", ROUTING),
        ("void tensorrt_llm::kernels::moeAllToAllKernel<1, false>()", ROUTING),
        ("void mooncake::dispatch<true, 8, 4, 7168>()", ROUTING),
        ("bmm_MxE4m3_MxE2m1MxE4m3_Fp32_t128x16x256u2_swiGlu_dynBatch_sm100f", EXPERTS),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 4096u, (deep_gemm::GemmType)2>()", EXPERTS),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 4096u, (deep_gemm::GemmType)0>()", REST),
        ("_fwd_kernel_ep_scatter_2", EXPERTS),
        ("_silu_and_mul_post_quant_kernel", EXPERTS),
        ("void marlin_moe_wna16::Marlin<half>()", EXPERTS),
        ("void marlin::Marlin<half>()", REST),
        ("_p_matmul_ogs_NNT_bf16xbf16xmxfp4_16x256x128x1", EXPERTS),
        ("_finalize_matmul_scatter_bf16", EXPERTS),
        ("triton_poi_fused_constant_pad_nd_moe_forward_0", REST),
        ("void vllm::cross_device_reduce_1stage<bf16, 8>()", COLLECTIVE),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>()", COLLECTIVE),
        ("void quickreduce::allreduce_prototype_twoshot<half>()", COLLECTIVE),
        ("rcclGenericKernel<1, false>", COLLECTIVE),
        ("_grouped_gemma_rmsnorm_kernel", REST),
        ("_gate_up_gemv_kernel", EXPERTS),
        ("_grouped_down_kernel", EXPERTS),
        ("gemm2_a4w4_port_bm32", EXPERTS),
        ("_expt_data_compute_stage1", EXPERTS),
        ("_router_triton_kernel", GATE),
        ("kernel_17", UNKNOWN),
        ("aiter::fmha_fwd_hd128_bf16", REST),
        ("flash_fwd_splitkv_combine_kernel", REST),
    ],
)
def test_other_libraries_kernels_are_placed_by_name(name, part):
    assert kernel_kind(name) == part


@needs_wheel
def test_every_kernel_that_mori_launches_is_known():
    names = re.findall(r'f"((?:Ep|Convert)\w+)_\{sfx\}', (WHEEL / "mori/ops/dispatch_combine.py").read_text())
    assert len(set(names)) > 15 and {kernel_kind(f"{name}_bf16") for name in names} == {ROUTING}


def test_every_kernel_that_this_package_launches_is_known():
    trees = [ast.parse(path.read_text()) for path in Path(rtp_llm_mori.__file__).parent.rglob("*.py")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    names = {ast.unparse(call.args[0]).split(".")[-1] for call in calls if ast.unparse(call.func) == "Launch"}
    assert (
        len(names) > 5
        and [name for name in names - {"kernel"} if kernel_kind(name) not in (ROUTING, EXPERTS, GATE)] == []
    )
