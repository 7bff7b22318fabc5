"""Whether the installed MoRI can be used."""

import inspect
import os
from functools import reduce

from rtp_llm_mori.routers.mori.requirements import INSTALL, TESTED_VERSION, release, why_it_did_not_load

_LAUNCH = ("block_num", "rdma_block_num", "warp_per_block")

# What this package uses, with the keywords that it passes.
_API = {
    "jit.core.compile_genco": (),
    "ops.EpDispatchCombineConfig": ("max_token_type_size", "kernel_type", "gpu_per_node", "num_qp_per_pe"),
    "ops.EpDispatchCombineKernelType.InterNodeV1": (),
    "ops.EpDispatchCombineKernelType.IntraNodeLL": (),
    "ops.EpDispatchCombineOp.dispatch": ("input", "weights", "scales", "indices", *_LAUNCH),
    "ops.EpDispatchCombineOp.combine": ("input", "weights", "indices", "use_external_inp_buf", *_LAUNCH),
    "ops.EpDispatchCombineOp.get_registered_combine_input_buffer": (),
    "ops.dispatch_combine.warmup_jit_kernels": (),
    "ops.tuning_config.TuningConfigManager.lookup": ("zero_copy", "quant_type", "topk"),
    "shmem.shmem_init_attr": (),
    "shmem.shmem_malloc": (),
    "shmem.api._shmem_module_loaded_gpus": (),
}


def why_unusable() -> str | None:
    """Why MoRI cannot be used in this process, as a sentence, or None if it can. It touches no device."""
    try:
        import mori.ops  # `import mori` alone succeeds even without ROCm
        import mori.shmem
    except (ImportError, OSError, RuntimeError) as error:  # the last from a broken rocm_sdk package
        return why_it_did_not_load(error)
    found = version()
    if release(found) and release(found) < release(TESTED_VERSION):
        return f"MoRI {found} is too old; run `{INSTALL}`."
    if missing := [name for name, keywords in _API.items() if not _provides(mori, name, keywords)]:
        return f"MoRI {found} lacks or has changed mori.{', mori.'.join(missing)}; run `{INSTALL}`."
    if (allocator := os.environ.get("MORI_EP_COMM", "").strip().lower()) not in ("", "shmem"):
        return f"MORI_EP_COMM is {allocator}, and only MoRI's shmem heap is supported; unset it."
    return None


def version() -> str:
    import mori

    return getattr(mori, "__version__", "unknown")


def _provides(mori: object, name: str, keywords: tuple[str, ...]) -> bool:
    try:
        found = reduce(getattr, name.split("."), mori)
    except AttributeError:
        return False
    return not keywords or (callable(found) and set(keywords) <= set(inspect.signature(found).parameters))
