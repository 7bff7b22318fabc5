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
from rtp_llm_mori.tools.trace.classify import EXPERTS, REST, ROUTING, part_of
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
    event("cpu_op", "fused_moe", 0, 9999, 1),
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
    ],
    ids=range(7),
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
        ("void vllm::moe::topkGatingSoftmax<8>()", REST),
        ("void aiter::grouped_topk_opt_sort_kernel<float>()", REST),
        ("void deep_ep::internode_ll::dispatch<true, 3, 10, 7168>()", ROUTING),
        ("moeA2ACombineKernel", ROUTING),
        ("ep_dispatch_0", ROUTING),
        ("aiter::fmha_fwd_hd128_bf16", REST),
        ("flash_fwd_splitkv_combine_kernel", REST),
    ],
)
def test_other_libraries_kernels_are_placed_by_name(name, part):
    assert part_of(name) == part


@needs_wheel
def test_every_kernel_that_mori_launches_is_known():
    names = re.findall(r'f"((?:Ep|Convert)\w+)_\{sfx\}', (WHEEL / "mori/ops/dispatch_combine.py").read_text())
    assert len(set(names)) > 15 and {part_of(f"{name}_bf16") for name in names} == {ROUTING}


def test_every_kernel_that_this_package_launches_is_known():
    trees = [ast.parse(path.read_text()) for path in Path(rtp_llm_mori.__file__).parent.rglob("*.py")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    names = {ast.unparse(call.args[0]).split(".")[-1] for call in calls if ast.unparse(call.func) == "Launch"}
    assert len(names) > 5 and [name for name in names - {"kernel"} if part_of(name) == REST] == []
