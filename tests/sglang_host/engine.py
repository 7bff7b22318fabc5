"""Runs an SGLang engine. Its processes fork from one that has imported this, since SGLang takes long to import."""

import multiprocessing
import os
import pickle

import torch.distributed as dist
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models import registry  # noqa: F401
from sglang.srt.plugins import load_plugins

import tests.sglang_host.absent  # noqa: F401  # isort: split
from rtp_llm_mori.hosts.common.hooks import wrap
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
    load_plugins()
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
