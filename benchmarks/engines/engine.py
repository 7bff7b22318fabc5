"""One vLLM engine, for compare.py. Before each measurement it prints a line, and waits for one in return."""

import json
import os
import statistics
import sys
import time
from argparse import ArgumentParser
from pathlib import Path

import torch
from weights import checkpoint, float32_logprobs, prompts

WORKLOADS = ((1, 32, 128), (16, 32, 128), (128, 32, 128), (16, 1024, 1))  # requests, prompt tokens, new tokens
SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 2048,
    "max_num_seqs": 128,
    "max_num_batched_tokens": 4096,
    "enable_prefix_caching": False,
    "attention_backend": "TRITON_ATTN",
    "kv_cache_memory_bytes": 2 << 30,
    "gpu_memory_utilization": 0.05,  # only checked against what is free
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 16, 128]},
}


class Engine:
    def __init__(self, folder: Path, settings: dict) -> None:
        from vllm import LLM, ModelRegistry
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
        from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

        for model in (GptOssForCausalLM, Qwen3MoeForCausalLM):  # or vLLM would inspect it in a new process
            ModelRegistry.register_model(model.__name__, model)
        load_model, self.seconds = DummyModelLoader.load_model, {}

        def timed_load(*args, **kwargs):
            start, model = time.perf_counter(), load_model(*args, **kwargs)
            torch.get_device_module(_device()).synchronize()
            self.seconds["load"] = time.perf_counter() - start
            return model

        DummyModelLoader.load_weights = lambda _, model, __: model.load_weights(checkpoint(folder, _device()))
        DummyModelLoader.load_model = timed_load
        start = time.perf_counter()
        self._llm = LLM(str(folder), **settings)
        self.seconds["start"] = time.perf_counter() - start
        self.vocabulary = self._llm.llm_engine.model_config.get_vocab_size()
        self.layers = self._llm.apply_model(lambda model: sum(hasattr(it, "rtp_llm_mori") for it in model.modules()))[0]

    def generate(self, texts: list[list[int]], count: int, **sampling) -> list:
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False, **sampling)
        return self._llm.generate([{"prompt_token_ids": text} for text in texts], sampling, use_tqdm=False)

    def logprobs(self, texts: list[list[int]]) -> list[float]:
        outputs = self.generate(texts, 1, prompt_logprobs=0)
        return [
            found[token].logprob
            for text, output in zip(texts, outputs, strict=True)
            for token, found in zip(text[1:], output.prompt_logprobs[1:], strict=True)
        ]

    def tokens_a_second(self, requests: int, length: int, count: int, seed: int) -> float:
        """New tokens, or the prompts' where there is only one."""
        texts = prompts(requests, length, self.vocabulary, seed)
        start = time.perf_counter()
        self.generate(texts, count)
        return requests * (count if count > 1 else length) / (time.perf_counter() - start)

    def profile(self, requests: int, steps: int = 32) -> dict[str, tuple[float, float]]:
        """Each kernel's launches and microseconds in a decode step. The prompts are one token long."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.generate(prompts(requests, 1, self.vocabulary), steps)
        kernels = sorted(profiler.key_averages(), key=lambda it: -it.self_device_time_total)
        return {it.key: (it.count / steps, it.self_device_time_total / steps) for it in kernels}


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["speed", "start", "reference"])
    parser.add_argument("folder", type=Path, help="of the model's config")
    parser.add_argument("result", type=Path)
    parser.add_argument("--repeats", type=int)
    args, result = parser.parse_args(), {}
    to_parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output

    def record(**found) -> None:
        result.update(found)
        args.result.write_text(json.dumps(result))

    def wait_for_turn() -> None:
        print(file=to_parent, flush=True)
        sys.stdin.readline()

    texts = prompts(4, 128, json.loads((args.folder / "config.json").read_text())["vocab_size"])
    if args.job == "reference":
        return record(logprobs=float32_logprobs(args.folder, texts, _device()))
    engine = Engine(args.folder, SETTINGS)
    if bool(engine.layers) != (os.environ["RTP_LLM_MORI"] == "1"):
        raise SystemExit(f"the plugin runs {engine.layers} layers; install it with pip, beside vLLM")
    record(seconds=engine.seconds)
    if args.job == "start":
        return None
    record(logprobs=engine.logprobs(texts))
    for requests, length, count in WORKLOADS:
        engine.tokens_a_second(requests, length, min(count, 8), seed=0)
    samples = {}
    for seed in range(args.repeats):
        wait_for_turn()  # engines take turns, since decode is bound by a host whose speed drifts
        for requests, length, count in WORKLOADS:
            speed = engine.tokens_a_second(requests, length, count, seed)
            samples.setdefault(f"{requests} x ({length}, {count})", []).append(speed)
        record(samples=samples, speeds={workload: statistics.median(each) for workload, each in samples.items()})
    wait_for_turn()
    record(profiles={requests: engine.profile(requests) for requests in (1, 16, 128)})
    wait_for_turn()  # an engine that exits would disturb the next


if __name__ == "__main__":
    main()
    os._exit(0)  # vLLM takes seconds to shut down
