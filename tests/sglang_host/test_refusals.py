"""What the plugin cannot do rightly stops SGLang, by name."""

from tests.engines.models import checkpoint, remote
from tests.ranks import run_ranks


def test_every_bad_setting_is_named(tmp_path):
    settings = {"tp_size": 2, "ep_num_redundant_experts": 2, "cpu_offload_gb": 1, "load_format": "sharded_state"}
    run = ("tests.sglang_host.engine:refusals", checkpoint(tmp_path, "qwen3_moe"), {"USE_MORI_EP": "1"}, settings)
    (reasons,) = run_ranks(1, remote, *run)
    named = [reason.split()[0] for reason in reasons]
    assert named == ["--ep-num-redundant-experts", "--cpu-offload-gb", "--load-format", "USE_MORI_EP"]


def test_a_private_name_that_has_moved_ends_the_process():
    missing = ("sglang.srt.layers.moe.ep_moe.layer", "get_moe_impl_class")
    (message,) = run_ranks(1, remote, "tests.sglang_host.engine:without", *missing)
    assert f"it relies on {'.'.join(missing)}" in message
