"""Throughput of `rtp-llm-mori serve` on one rank, beside `transformers serve` with continuous batching.

Both servers stay up on loopback and take the same load in turn. Tokens for each second of the server's own CPU
time are shown too, since other work on the machine disturbs that figure less.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import openai
import psutil

TOPICS = ("rivers", "glass", "bread", "chess", "volcanoes", "bees", "clocks", "bridges")
BATCH_TOKENS, CACHE_TOKENS = 512, 16384


class Server:
    def __init__(self, process: psutil.Popen, port: int, model: str) -> None:
        self.process, self.model = process, model
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=900)

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def ask(self, number: int, tokens: int) -> int:
        question = f"Write essay {number}: a long history of {TOPICS[number % len(TOPICS)]}."
        *_, last = self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": question}],
            max_tokens=tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        return last.usage.completion_tokens

    def measure(self, clients: int, tokens: int, first: int) -> tuple[float, float]:
        """Generated tokens for each second, and for each CPU second. Reading the prompts is included."""
        start, busy = time.perf_counter(), self._cpu_seconds()
        with ThreadPoolExecutor(clients) as pool:
            total = sum(pool.map(self.ask, range(first, first + clients), [tokens] * clients))
        return total / (time.perf_counter() - start), total / (self._cpu_seconds() - busy)

    def _cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())


@contextmanager
def started(command: list[str], args: argparse.Namespace) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "--dtype", args.dtype, "--device", args.device]
    with tempfile.NamedTemporaryFile() as log:
        process = psutil.Popen([*command, *flags], stdout=log, stderr=subprocess.STDOUT)
        server = Server(process, port, args.model)
        try:
            while process.poll() is None:
                with suppress(openai.APIConnectionError):
                    server.ask(0, 2)
                    break
                time.sleep(1)
            else:
                sys.exit(Path(log.name).read_text())
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in server.processes():
                    each.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--page", type=int, default=16, help="for transformers serve; ours is 16, or 256 on a GPU")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    scripts = Path(sys.executable).parent
    ours = f"--max_batch_tokens={BATCH_TOKENS} --kv_cache_tokens={CACHE_TOKENS}"
    theirs = f"--continuous-batching --cb-max-batch-tokens={BATCH_TOKENS} --cb-block-size={args.page}"
    theirs += f" --cb-num-blocks={CACHE_TOKENS // args.page + 1}"
    commands = {
        "rtp-llm-mori serve": [str(scripts / "rtp-llm-mori"), "serve", "--model", args.model, *ours.split()],
        "transformers serve": [str(scripts / "transformers"), "serve", args.model, *theirs.split()],
    }
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(command, args)) for name, command in commands.items()}
        for clients in args.clients:
            rates: dict[str, list[tuple[float, float]]] = {name: [] for name in servers}
            for repeat in range(args.repeats):
                for name in sorted(servers, reverse=bool(repeat % 2)):
                    rates[name].append(servers[name].measure(clients, args.tokens, repeat * clients))
            for name, pairs in rates.items():
                wall, cpu = (
                    f"{statistics.median(each):.1f} ({min(each):.1f} to {max(each):.1f})"
                    for each in zip(*pairs, strict=True)
                )
                load = os.getloadavg()[0]
                print(f"{clients} clients, {name}: {wall} tokens/s, {cpu} a CPU second, load {load:.1f}", flush=True)


if __name__ == "__main__":
    main()
