"""vLLM's settings that the plugin cannot serve rightly, found before any weight is read."""

from collections.abc import Iterator
from typing import Any

from vllm import envs

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.hosts.common.ranks import need_expert_parallelism
from rtp_llm_mori.hosts.common.refusals import AS_STORED, CHECKPOINT_LOADERS, OWN_BALANCER, REPACKED, VARIES, refuse

# Where vLLM keeps a setting, its flag, and why it must stay off. A release that lacks one cannot turn it on.
_SWITCHES = (
    ("lora_config", "--enable-lora", REPACKED),
    ("weight_transfer_config", "--weight-transfer-config", REPACKED),
    ("model_share_config", "--model-share-config", REPACKED),
    ("model_config.enable_sleep_mode", "--enable-sleep-mode", REPACKED),
    ("offload_config.uva.cpu_offload_gb", "--cpu-offload-gb", REPACKED),
    ("offload_config.prefetch.offload_group_size", "--offload-group-size", REPACKED),
    ("kernel_config.monokernel", "--monokernel", REPACKED),
    ("parallel_config.enable_eplb", "--enable-eplb", OWN_BALANCER),
    ("parallel_config.use_ubatching", "--enable-dbo or --ubatch-size", "micro-batches cannot share the buffers"),
    ("parallel_config.enable_elastic_ep", "--enable-elastic-ep", "the plugin's ranks are fixed at start-up"),
    ("parallel_config.enable_fault_tolerance", "--enable-fault-tolerance", "the plugin stops when a rank is lost"),
)


def check_settings(config: Any, options: MoeConfig) -> None:
    refuse([*_engine(config), *_ranks(config.parallel_config, options)])


def _engine(config: Any) -> Iterator[str]:
    if not config.model_config.is_moe:
        yield "the model has no routed experts; start it without the plugin"
    for path, flag, why in _SWITCHES:
        value = config
        for name in path.split("."):
            value = getattr(value, name, None)
        if value:
            yield f"{flag} is set, and {why}; leave it out"
    if (loader := config.load_config.load_format) not in CHECKPOINT_LOADERS:
        yield f"--load-format is {loader}, and {AS_STORED}; leave it out"
    if envs.VLLM_BATCH_INVARIANT:
        yield f"VLLM_BATCH_INVARIANT is set, and {VARIES}; unset it"
    if (backend := config.kernel_config.moe_backend) != "auto":
        yield f"--moe-backend is {backend}, which the plugin would replace; leave it out"


def _ranks(ranks: Any, options: MoeConfig) -> Iterator[str]:
    is_vllms_choice = getattr(ranks, "_all2all_backend_auto_one_sided", False)
    if ranks.all2all_backend != "allgather_reducescatter" and not is_vllms_choice:
        yield (
            f"--all2all-backend is {ranks.all2all_backend}, and the plugin carries the tokens itself; "
            "leave it out, and set USE_MORI_EP=1 for MoRI"
        )
    if ranks.prefill_context_parallel_size > 1:
        yield "--prefill-context-parallel-size is above 1, and the plugin cannot count those ranks' tokens"
    if ranks.expert_placement_strategy != "linear":
        yield (
            f"--expert-placement-strategy is {ranks.expert_placement_strategy}, and experts must be loaded in order; "
            "leave it out, and place them with RTP_LLM_MORI_PLACEMENT_FILE"
        )
    if ranks.data_parallel_size > 1 and not ranks.enable_expert_parallel:
        yield "--data-parallel-size is above 1, which would shard every expert; add --enable-expert-parallel"
    if ranks.tensor_parallel_size > 1 and not ranks.enable_expert_parallel:
        yield from need_expert_parallelism(options, "--enable-expert-parallel")
    if ranks.pipeline_parallel_size > 1 and options.save_load_file:
        yield "--pipeline-parallel-size is above 1, and each stage would overwrite save_load_file; leave one out"
