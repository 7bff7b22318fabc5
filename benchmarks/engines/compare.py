#!/usr/bin/env python3
"""Tokens a second in vLLM, with the plugin and without, on one GPU.

All engines start side by side and are then timed, and then profiled, one at a time. After that each starts once
more, with warm caches, for the loading times.
At 16 layers they need about 110 GiB together.
"""

import json
import os
import select
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean, mean

from models import MODELS, write_config

SIDES = {"stock": "0", "plugin": "1"}
WITH_REFERENCE = "gpt-oss-mxfp4"
TIMING_S = 8  # kept for each engine: one that starts later is given up, so that the others are still timed


def launch(args: Namespace, job: str, model: str, side: str) -> subprocess.Popen:
    name = args.folder / f"{model}.{side}{'.warm' if job == 'start' else ''}"
    # The runner that later releases always use. With 0.26's default, a decode step waits for the CPU.
    defaults = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
    variables = {
        "RTP_LLM_MORI": SIDES.get(side, "0"),
        "VLLM_CACHE_ROOT": str(args.cache / f"{model}.{side}"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    script = Path(__file__).with_name("engine.py")
    command = [sys.executable, script, job, args.cache / model, f"{name}.json", f"--repeats={args.repeats}"]
    with open(f"{name}.log", "w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        return subprocess.Popen(command, env=defaults | dict(os.environ) | variables, bufsize=0, **pipes)


def answers(process: subprocess.Popen, deadline: float) -> bool:
    """Whether it prints a line in time. If not, it has ended or is ended."""
    if select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))[0] and process.stdout.readline():
        return True
    process.kill()
    return False


def takes_turn(process: subprocess.Popen, deadline: float) -> bool:
    with suppress(BrokenPipeError):
        process.stdin.write(b"\n")
    return answers(process, deadline)


def measure(args: Namespace) -> None:
    began, engines = time.monotonic(), [(model, side) for model in args.models for side in SIDES]
    deadline = began + args.seconds
    for model in args.models:
        write_config(args.cache / model, model, args.layers)
    started = [launch(args, "speed", *engine) for engine in engines]
    if WITH_REFERENCE in args.models:
        started.append(launch(args, "reference", WITH_REFERENCE, "float32"))
    ready = [process for process in started if answers(process, deadline - TIMING_S * len(engines))]
    print(f"{len(ready)} of {len(engines)} engines are ready after {time.monotonic() - began:.0f} s", flush=True)
    timed = ready
    for _ in range(args.repeats):
        timed = [process for process in timed if takes_turn(process, deadline)]
    print(f"{len(timed)} are timed after {time.monotonic() - began:.0f} s", flush=True)
    for process in timed:
        takes_turn(process, deadline)
    for process in started:
        process.kill()
        process.wait()
    if len(timed) == len(engines):
        for process in [launch(args, "start", *engine) for engine in engines]:
            answers(process, deadline)
            process.wait()


def read(folder: Path, name: str) -> dict:
    return json.loads(file.read_text()) if (file := folder / f"{name}.json").exists() else {}


def gap(first: dict, second: dict) -> str:
    pairs = list(zip(first.get("logprobs", []), second.get("logprobs", []), strict=False))
    return f"{mean(abs(a - b) for a, b in pairs):.4f}" if pairs else "unknown"


def report(folder: Path, model: str) -> bool:
    """True if nothing is missing."""
    stock, ours = (read(folder, f"{model}.{side}") for side in SIDES)
    print(f"\n{model}: requests x (prompt tokens, new tokens), and tokens a second")
    ratios = []
    for (workload, theirs), mine in zip(stock.get("speeds", {}).items(), ours.get("speeds", {}).values(), strict=False):
        ratios.append(mine / theirs)
        print(f"  {workload:16} stock {theirs:8.0f}  plugin {mine:8.0f}  x{ratios[-1]:.3f}")
    if is_whole := len(ratios) == 4:
        print(f"  geometric mean x{geometric_mean(ratios):.3f}")
    print(f"  mean gap in prompt logprobs: {gap(stock, ours)} between the two")
    if exact := read(folder, f"{model}.float32"):
        print(f"  from float32: stock {gap(stock, exact)}, plugin {gap(ours, exact)}")
    for side, cold in zip(SIDES, (stock, ours), strict=True):
        for caches, result in (("cold", cold), ("warm", read(folder, f"{model}.{side}.warm"))):
            if seconds := result.get("seconds"):
                print(f"  {side}, {caches} caches: starts in {seconds['start']:.1f} s, {seconds['load']:.1f} s to load")
        for requests, kernels in cold.get("profiles", {}).items():
            total = sum(time for _, time in kernels.values())
            print(f"  {side}, a decode step of {requests}: {total:.0f} us in kernels")
            for name, (launches, microseconds) in list(kernels.items())[:6]:
                print(f"    {microseconds:7.0f} us {launches:5.0f} x {name[:60]}")
    if not is_whole:
        print(f"  an engine failed or ran out of time; see {folder}/{model}.*.log")
    return is_whole


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the results and each engine's log")
    parser.add_argument("--cache", type=Path, default=Path("build/engines"), help="for configs and compiled graphs")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5, help="of each workload; the median counts")
    parser.add_argument("--seconds", type=float, default=900, help="after which every engine is stopped")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if any(args.folder.glob("*.json")):
        parser.error(f"{args.folder} holds earlier results; name another folder")
    measure(args)
    complete = [report(args.folder, model) for model in args.models]
    sys.exit(not all(complete))


if __name__ == "__main__":
    main()
