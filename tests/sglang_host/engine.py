"""Runs an SGLang engine. Its processes fork from one that has imported this, since SGLang takes long to import."""

import multiprocessing
import os
import pickle
from importlib import import_module
from unittest import mock

import pytest
import torch.distributed as dist
from sglang.srt.arg_groups import model_hook
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models import glm4_moe, registry  # noqa: F401
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_parallel, publish
from sglang.srt.server_args import ServerArgs

from rtp_llm_mori.hosts.common.hooks import wrap
from rtp_llm_mori.hosts.common.switch import options_if_asked_for
from tests.engines.models import Answer, inspect
from tests.mori import double

TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1  # padded batches ask for it
SMALL = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "disable_radix_cache": True,
    "max_total_tokens": 256,
    "chunked_prefill_size": 128,
    "skip_tokenizer_init": True,
}


def _report_to(folder):
    """Each rank leaves what it has seen of the plugin in a file."""

    def forward(stock, runner, *args, **kwargs):
        if not hasattr(runner, "seen"):
            runner.seen = inspect(runner.model)
        output = stock(runner, *args, **kwargs)
        runner.seen.finish()
        (draft := folder / f"{dist.get_rank()}.draft").write_bytes(pickle.dumps(runner.seen))
        draft.replace(draft.with_suffix(".seen"))
        return output

    wrap(ModelRunner, "forward", forward)


def _share_shared_experts(stock, *args, **kwargs):
    """As DeepSeek's model does, where every expert-parallel rank runs a copy."""
    stock(*args, **kwargs | {"fused_shared_experts_scaling_factor": 1 / get_parallel().moe_ep_size})


def _as_on_nvidia(stock, *args, **kwargs):
    with mock.patch.object(glm4_moe, "_is_cuda", True):
        return stock(*args, **kwargs)


def refusals(folder, variables, settings):
    os.environ.update(variables)
    arguments = ServerArgs(model_path=str(folder), **SMALL | settings)
    arguments.resolve_once()
    publish(arguments, role="scheduler")
    with pytest.raises(ValueError) as error:
        import_module("rtp_llm_mori.hosts.sglang.validate").check_settings(options_if_asked_for())
    return str(error.value).splitlines()[1:]


def without(module, name):
    """What ends a process whose SGLang lacks that name."""
    os.environ["RTP_LLM_MORI"] = "1"
    delattr(import_module(module), name)
    with pytest.raises(SystemExit) as error:
        load_plugins()
    return str(error.value)


def serve(folder, variables, settings, batches):
    """The answers to each batch of requests, and what each rank saw."""
    dist.destroy_process_group()  # SGLang starts its own ranks
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    cores, ranks = sorted(os.sched_getaffinity(0)), range(settings.get("tp_size", 1))
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(str(cores[rank % len(cores)]) for rank in ranks)
    os.environ.update({"RTP_LLM_MORI_EXECUTOR": "torch"} | variables)
    if variables.get("USE_MORI_EP"):
        double.install()
    if settings.get("enforce_shared_experts_fusion"):  # GLM does it only on a GPU
        glm4_moe.Glm4MoeForCausalLM.shared_experts_fusion_disable_reason = staticmethod(lambda *_: None)
        wrap(glm4_moe.TopK, "__init__", _share_shared_experts)
    if "GptOss" in (folder / "config.json").read_text():  # SGLang would insist on attention with sinks
        wrap(model_hook, "handle_model_specific_adjustments", lambda *_: None)
        for name in ("forward_extend", "forward_decode"):
            wrap(TorchNativeAttnBackend, name, lambda stock, *args, sinks, **kwargs: stock(*args, **kwargs))
    load_plugins()
    if variables.get("SCALE_AS_ON_NVIDIA"):  # where GLM leaves the routed scale to the experts
        import_module("rtp_llm_mori.hosts.sglang.method").is_cuda = lambda: True
        wrap(glm4_moe.Glm4MoeSparseMoeBlock, "forward_normal", _as_on_nvidia)
    _report_to(folder)
    engine, answers = Engine(model_path=str(folder), **SMALL | settings), []
    try:
        for requests in batches:
            outputs = engine.generate(
                input_ids=[request.prompt for request in requests],
                sampling_params=[{"temperature": 0, "max_new_tokens": it.count, "ignore_eos": True} for it in requests],
                return_logprob=True,
                logprob_start_len=0,
            )
            for output in outputs:
                logprobs = [logprob for logprob, *_ in output["meta_info"]["input_token_logprobs"][1:]]
                answers.append(Answer(output["output_ids"], logprobs))
    finally:
        engine.shutdown()
    return answers, [pickle.loads((folder / f"{rank}.seen").read_bytes()) for rank in ranks]
