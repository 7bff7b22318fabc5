"""`python -m tests.transformers_host.memory`: each rank's peak resident memory while it loads each layout.

Mapped pages count. The bound is 1.2 times what the rank keeps, plus its share of one layer's experts as stored.
"""

import re
import tempfile
from pathlib import Path

import torch

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.hosts.transformers.tokenizer import quiet_libraries
from tests.ranks import run_ranks
from tests.transformers_host.checkpoints import small_checkpoint
from tests.transformers_host.granite import GRANITE
from tests.transformers_host.quantized import quantized_copy
from tests.transformers_host.test_published import PUBLISHED

SHAPE = {"dtype": torch.bfloat16, "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 64}
FOUR_BITS = {format: layout for family, format, layout in PUBLISHED if family == "kimi_k25"}


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, quantize):
    quiet_libraries(show_progress=False)
    before = resident_mib("VmRSS")
    model = from_pretrained(name, device="cpu", quantize=quantize)
    peak, layers = resident_mib("VmHWM") - before, model.moe_factory.layers
    experts = sum(part.nbytes for layer in layers for part in layer.buffers()) / 2**20
    kept = experts + sum(part.nbytes for part in model.parameters()) / 2**20
    layer = experts / len(layers) * (16 / 4.25 if quantize else 1)
    return f"keeps {kept:.0f}, peak {peak:.0f}, bound {1.2 * kept + layer:.0f} MiB"


def show(label, name, quantize=None):
    print(label, run_ranks(2, measure, name, quantize, deadline_s=900), flush=True)


if __name__ == "__main__":
    quiet_libraries(show_progress=False)
    show("Granite", GRANITE)
    show("Granite to MXFP4", GRANITE, "mxfp4")
    for family, layout, experts in [
        ("qwen3_moe", "fp8_block", {"num_experts": 32, "moe_intermediate_size": 512}),
        ("qwen3_moe", "int4", {"num_experts": 32, "moe_intermediate_size": 512}),
        ("qwen3_moe", "nvfp4", {"num_experts": 32, "moe_intermediate_size": 512}),
        ("gpt_oss", "gpt_oss_mxfp4", {"num_local_experts": 32, "intermediate_size": 512}),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            plain = small_checkpoint(Path(folder, "plain"), family, shard_size="9GB", **SHAPE, **experts)
            show(family, plain)
            show(layout, quantized_copy(plain, Path(folder, "packed"), FOUR_BITS.get(layout, layout)))
