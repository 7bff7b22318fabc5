"""What a rank does. On a CPU, ranks fork from a process that has imported this, since vLLM takes long to import."""

import os
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams, envs
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager, CUDAGraphMode

from tests.engines.models import LONG, Answer, inspect
from tests.ranks import own_gpu

_MODELS = {"Qwen3MoeForCausalLM": "qwen3_moe", "Glm4MoeForCausalLM": "glm4_moe", "GptOssForCausalLM": "gpt_oss"}
for _name, _module in _MODELS.items():  # or vLLM would inspect each in a new process
    ModelRegistry.register_model(_name, getattr(import_module(f"vllm.model_executor.models.{_module}"), _name))

SMALL = {
    "kv_cache_memory_bytes": 1 << 24,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "external_launcher",
}
if torch.cuda.device_count():
    SMALL |= {"attention_backend": "TRITON_ATTN", "gpu_memory_utilization": 0.02, "disable_custom_all_reduce": True}
else:
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    SMALL |= {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
    }
    # vLLM chooses a kernel before the plugin replaces it, and has none for quantised experts on most CPUs.
    for _kernel in vars(cpu_moe).values():
        if isinstance(_kernel, type) and _kernel.__name__.startswith("CPUExperts"):
            _kernel.is_supported_config = staticmethod(lambda *_, **__: (True, None))
    _SCHEME = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
    for _module, _format in ((f"{_SCHEME}_wna16", "wna16"), (f"{_SCHEME}_w4a4_nvfp4", "nvfp4"), ("modelopt", "nvfp4")):
        _names = vars(import_module(f"vllm.model_executor.layers.quantization.{_module}"))
        _names[f"select_{_format}_moe_backend"] = lambda **_: (None, None)


def start(folder, variables, **settings):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), **variables)
    if torch.cuda.device_count():
        os.environ.update(LOCAL_RANK=str(own_gpu().index), VLLM_CACHE_ROOT=f"{folder}/cache")
    else:
        os.environ.update(LOCAL_RANK=str(dist.get_rank()), RTP_LLM_MORI_EXECUTOR="torch")
        if variables.get("USE_MORI_EP"):
            import_module("tests.mori.double").install()
    llm = LLM(str(folder), **SMALL | settings)
    return llm, llm.llm_engine.model_executor.driver_worker.worker


def generate(llm, requests):
    greedy = {"temperature": 0, "prompt_logprobs": 0, "ignore_eos": True, "detokenize": False}
    prompts = [{"prompt_token_ids": request.prompt} for request in requests]
    sampling = [SamplingParams(max_tokens=request.count, **greedy) for request in requests]
    answers = []
    for output in llm.generate(prompts, sampling, use_tqdm=False):
        pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
        answers.append(Answer(list(output.outputs[0].token_ids), [found[token].logprob for found, token in pairs]))
    return answers


def serve(folder, variables, settings, requests_by_group):
    """This rank's answers, and what it saw of the plugin."""
    llm, worker = start(folder, variables, **settings)
    seen = inspect(worker.get_model())
    answers = generate(llm, requests_by_group[dist.get_rank() // settings.get("tensor_parallel_size", 1)])
    seen.finish()
    dist.barrier()  # or a rank that ends would break off the others' last pass
    return answers, seen


def compiled_and_replayed(folder):
    """A CPU captures no graphs, so the replay is of a stand-in that notes whether a step is open."""
    variables = {"RTP_LLM_MORI": "1", "RTP_LLM_MORI_MAX_TOKENS_PER_RANK": "8", "VLLM_CPU_CI_ENV": "1"}
    compilation = {"mode": 3, "custom_ops": ["none"]}
    llm, worker = start(folder, variables, dtype="float32", enforce_eager=False, compilation_config=compilation)
    seen = inspect(worker.get_model())
    answers = generate(llm, [LONG])
    routers = [module.router for module in worker.get_model().modules() if hasattr(module, "routed_experts")]
    assert [router._compute_routing.__module__ for router in routers] == ["rtp_llm_mori.hosts.vllm.gate"] * 2

    batch, plans = BatchExecutionDescriptor(cg_mode=CUDAGraphMode.FULL, num_tokens=4, num_reqs=4), []
    graph = SimpleNamespace(replay=lambda: plans.append(seen.layers[0]._steps.plan))
    worker.model_runner.cudagraph_manager = manager = SimpleNamespace(graphs={batch: graph})
    CudaGraphManager.run_fullgraph(manager, batch)
    with pytest.raises(ValueError, match="reload_weights cannot reach the experts"):
        worker.reload_weights()
    return answers, torch._dynamo.utils.counters["stats"]["unique_graphs"], plans, envs.compile_factors()


def untouched(folder):
    """Our modules that vLLM has imported, once it has loaded its plugins."""
    import sys

    before = set(sys.modules)
    EngineArgs(str(folder))
    return {name for name in set(sys.modules) - before if name.startswith("rtp_llm_mori")}, envs.compile_factors()


def refusal(folder, variables, settings, missing=None):
    """The error, from a folder whose weights cannot be read. `missing` is a name that vLLM is to lack."""
    (folder / "model.safetensors").write_text("unreadable")
    if missing:
        delattr(import_module(missing[0]), missing[1])
    with pytest.raises((ValueError, ImportError)) as error:
        start(folder, variables, **settings)
    dist.barrier()
    return str(error.value)
