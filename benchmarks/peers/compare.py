#!/usr/bin/env python3
"""Time an expert executor beside its peers and the physical floor, on one Hopper GPU."""

import argparse
import json
import statistics
from pathlib import Path

import peers
import torch
from triton.testing import do_bench
from workload import (
    MODELS,
    Forward,
    Model,
    build_candidate,
    in_receive_buffer,
    least_work,
    random_batch,
    random_experts,
    reference,
    rtp_llm_remap,
)

# ||out - reference|| / ||reference||, in any row
TOLERANCE = {"bf16": 2e-2, "mxfp4": 2e-2, "fp8": 1e-1, "nvfp4": 2e-2, "int4": 2e-2, "int4_g128": 2e-2}


def ceilings() -> tuple[float, dict[str, float]]:
    """Bytes a second that this GPU reads, and dense operations a second for each format."""
    data = torch.randn(2**30)
    bandwidth = data.nbytes / do_bench(data.sum, return_mode="median") * 1e3
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16)
    bf16 = 2 * 8192**3 / do_bench(lambda: a @ b, return_mode="median") * 1e3
    a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T, torch.ones(())
    fp8_ms = do_bench(lambda: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16), return_mode="median")
    return bandwidth, dict.fromkeys(TOLERANCE, bf16) | {"fp8": 2 * 8192**3 / fp8_ms * 1e3}


def microseconds(forward: Forward, batches: list, expected: list[torch.Tensor], tolerance: float) -> float:
    """Median time a batch in a replayed graph. The batches differ, so the cache helps little."""

    def check(out: torch.Tensor, want: torch.Tensor) -> None:
        error = ((out[: len(want)].float() - want).norm(dim=1) / want.norm(dim=1)).max().item()
        if not error < tolerance:
            raise ValueError(f"wrong result: a row is off by {error:.3g}")

    for batch, want in zip(batches, expected, strict=True):
        check(forward(*batch), want)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for batch in batches:
            out = forward(*batch)
    out.fill_(float("nan"))
    time = do_bench(graph.replay, warmup=10, rep=60, return_mode="median") * 1e3 / len(batches)
    check(out, expected[-1])
    return time


def measure(
    runners: dict[str, list[Forward]],
    batches: list,
    expected: list[torch.Tensor],
    tolerance: float,
    failures: list[str],
) -> dict[str, float]:
    """Each runner's fastest variant. A runner with no working variant is added to `failures`."""
    times = {}
    for name, variants in runners.items():
        for forward in variants:
            try:
                time = microseconds(forward, batches, expected, tolerance)
                times[name] = min(time, times.get(name, time))
            except Exception as error:
                print(f"  {name} failed: {type(error).__name__}: {str(error)[-300:]}")
        if name not in times:
            failures.append(name)
    return times


def summarize(rows: list[dict]) -> None:
    for format in dict.fromkeys(row["format"] for row in rows):
        chosen = [row for row in rows if row["format"] == format]
        for name in ("floor", "candidate"):
            ratios = [row["best_peer"] / row[name] for row in chosen if name in row]
            if ratios:
                print(
                    f"{format}: best peer / {name}: geomean {statistics.geometric_mean(ratios):.2f}, "
                    f"lowest {min(ratios):.2f}, {len(ratios)} of {len(chosen)} cases"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--candidate", help="module:function; takes workload.Experts, returns f(x, ids, weights, count)"
    )
    parser.add_argument(
        "--models", nargs="+", default=list(MODELS), help="names, or hidden,intermediate,experts,top_k,ep_size"
    )
    parser.add_argument("--formats", nargs="+", default=list(TOLERANCE), choices=list(TOLERANCE))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 1024, 4096], help="per rank")
    parser.add_argument(
        "--peers",
        nargs="*",
        default=list(peers.PEERS),
        choices=list(peers.PEERS),
        help="fewer for a quick look; with none, the floor stands in for the best peer",
    )
    parser.add_argument("--skew", type=float, default=0.3)
    parser.add_argument("--rtp-llm-remap", action="store_true", help="also time RTP-LLM's remap")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    torch.set_default_device("cuda")
    bandwidth, rates = ceilings()
    print(
        f"{torch.cuda.get_device_name()}: {bandwidth / 1e12:.2f} TB/s, "
        f"{rates['bf16'] / 1e12:.0f} bf16 and {rates['fp8'] / 1e12:.0f} fp8 TFLOP/s; times in microseconds"
    )
    rows, failures = [], []
    for format in args.formats:
        for name in args.models:
            torch.manual_seed(0)
            experts = random_experts(MODELS.get(name) or Model(*map(int, name.split(","))), format)
            rivals, ours = peers.peers(experts, args.peers), {}
            if args.candidate:
                ours["candidate"] = [build_candidate(args.candidate, experts)]
            for tokens in args.tokens:
                torch.manual_seed(tokens)
                batches = [random_batch(experts.model, tokens, args.skew) for _ in range(8 if tokens < 512 else 2)]
                work = [least_work(experts, batch) for batch in batches]
                floor = statistics.mean(max(b / bandwidth, f / rates[format]) for b, f in work) * 1e6
                checks = [reference(experts, batch) for batch in batches], TOLERANCE[format], failures
                times = measure(rivals, batches, *checks)
                best = min(times.values(), default=floor)
                if args.rtp_llm_remap:
                    remapped = [rtp_llm_remap(experts.model, batch) for batch in batches]
                    times["rtp-llm-remap"] = min(measure(rivals, remapped, *checks).values())
                buffers = [in_receive_buffer(batch, tokens * experts.model.ep_size) for batch in batches]
                times |= {**measure(ours, buffers, *checks), "floor": floor}
                rows.append(
                    {
                        "gpu": torch.cuda.get_device_name(),
                        "format": format,
                        "model": name,
                        "tokens": tokens,
                        "best_peer": best,
                        **times,
                    }
                )
                print(format, name, tokens, *(f"{k}={v:.0f}" for k, v in times.items()), flush=True)
                if args.json:
                    args.json.write_text(json.dumps(rows, indent=1))
    summarize(rows)
    if failures:
        raise SystemExit(f"these figures do not count: {len(failures)} failed cases of {sorted(set(failures))}")


if __name__ == "__main__":
    main()
