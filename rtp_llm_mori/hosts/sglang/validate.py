"""SGLang's settings that the plugin cannot serve rightly, found before any weight is read."""

from collections.abc import Iterator
from functools import reduce

from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.hosts.common.hooks import find
from rtp_llm_mori.hosts.common.ranks import need_expert_parallelism
from rtp_llm_mori.hosts.common.refusals import AS_STORED, CHECKPOINT_LOADERS, OWN_BALANCER, REPACKED, VARIES, refuse

_OVERLAP = "overlapping batches cannot share the router's buffers"
_FIXED = "the plugin's ranks are fixed at start-up"
# Where SGLang keeps a setting, the values that the plugin can serve, and why no others.
_SETTINGS = (
    (get_exec, "overlap.enable_two_batch_overlap", [False], _OVERLAP),
    (get_exec, "overlap.enable_single_batch_overlap", [False], _OVERLAP),
    (get_exec, "deterministic.enable_deterministic_inference", [False], VARIES),
    (get_exec, "moe.enable_eplb", [False], OWN_BALANCER),
    (get_exec, "moe.ep_num_redundant_experts", [0], OWN_BALANCER),
    (get_exec, "moe.init_expert_location", ["trivial"], OWN_BALANCER),
    (get_exec, "moe.enable_waterfill", [False], OWN_BALANCER),
    (get_exec, "moe.elastic_ep_backend", [None], _FIXED),
    (get_exec, "moe.moe_a2a_backend", ["none", "mori"], "the plugin stands in only for mori"),
    (get_exec, "moe.enable_paged_experts", [False], REPACKED),
    (get_exec, "moe.kt_weight_path", [None], REPACKED),
    (get_exec, "features.enable_memory_saver", [False], REPACKED),
    (get_exec, "kernel.enable_amd_monokernel", [False], REPACKED),
    (get_exec, "offload.cpu_offload_gb", [0], REPACKED),
    (get_exec, "offload.offload_group_size", [-1], REPACKED),
    (get_lora, "enable_lora", [None, False], REPACKED),
    (get_model, "weight_cache_mode", ["off"], REPACKED),
    (get_model, "startup_weight_load_mode", ["serial"], REPACKED),
    (get_model, "load_format", CHECKPOINT_LOADERS, AS_STORED),
    (get_parallel, "dwdp_size", [1], REPACKED),
    (get_parallel, "moe_dp_size", [1], "the plugin spreads each expert over all ranks"),
)


def check_settings(options: MoeConfig) -> None:
    refuse([*_engine(), *_ranks(options)])


def _engine() -> Iterator[str]:
    for group, path, allowed, why in _SETTINGS:
        names = path.split(".")
        if (value := reduce(find, names, group())) not in allowed:
            yield f"--{names[-1].replace('_', '-')} is {value}, and {why}; leave it out"
    moe = get_exec().moe
    if moe._moe_runner_backend_explicitly_set and moe.moe_runner_backend not in ("auto", "triton"):
        yield f"--moe-runner-backend is {moe.moe_runner_backend}, which the plugin would replace; leave it out"


def _ranks(options: MoeConfig) -> Iterator[str]:
    ranks = get_parallel()
    if ranks.moe_ep_size == 1 < ranks.tp_size:
        yield from need_expert_parallelism(options, f"--ep-size {ranks.tp_size}")
    elif ranks.moe_tp_size > 1 and (options.rebalance_steps or options.save_load_file):
        yield f"each expert is sharded over {ranks.moe_tp_size} ranks, whose loads are not joined; raise --ep-size"
    if ranks.pp_size > 1 and options.save_load_file:
        yield "--pp-size is above 1, and each stage would overwrite save_load_file; leave one out"
    if get_exec().moe.moe_a2a_backend == "mori" and (ranks.attn_cp_size > 1 or ranks.disable_attn_tp_gather):
        yield (
            "with context parallelism or --disable-attn-tp-gather, the plugin cannot count each rank's tokens; "
            "leave out --moe-a2a-backend"
        )
