"""Every default tile of every format, executed, against the reference that rounds as the kernels do."""

from dataclasses import asdict, astuple
from itertools import zip_longest

import pytest
import torch

from rtp_llm_mori.measure.reference import row_errors
from rtp_llm_mori.measure.rounding import rounded_output
from rtp_llm_mori.spec.rows import Rows
from tests.amd.running import FORMATS, on_amd, on_both
from tests.kernels.layers import Layer
from tests.kernels.offline import default_tiles, pass_for_2_gib

pytestmark = on_both

FULL, NARROW, FOREIGN = 4, 5, 0  # of six experts the last three are local, so one is idle


def tile_pairs(device, format):
    """Those of gate/up and of down, each at least once."""
    problems = Layer(device, format).executor.problems.values()
    gate_up, down = (sorted(default_tiles(problem), key=astuple) for problem in problems)
    return [(first or second, second or first) for first, second in zip_longest(gate_up, down)]


def layer_for(device, format, gate_up, down):
    """Its steps go round the pipelined loop twice or more, and its last step and last weight rows are short."""
    hidden, inner = ((tile.stages + 1) * tile.block_k - 32 for tile in (gate_up, down))
    shape = {"hidden_size": hidden, "intermediate_size": inner, "expert_num": 6, "moe_k": 2}
    layer = Layer(device, format, ep_size=2, bias=True, **shape)
    layer.executor.pin(1, {"gate_up": asdict(gate_up), "down": asdict(down)})
    return layer


def assert_agrees(layer, ids):
    x, weights, _ = layer.random.batch(len(ids))
    out, expected = layer(x, weights, ids, pairs=1), rounded_output(layer.case, layer.weights, Rows(x, weights, ids))
    errors = row_errors(out, expected.double())[expected.any(1)]
    # The order of a sum tips a few roundings, and in FP8 a tipped peak rounds its whole block anew.
    worst = 2e-2 if layer.executor.input_quantization(layer.case) else 4e-3
    assert errors.median() < 2e-4 and errors.max() < worst, layer.executor.settings(1)
    assert not out[~expected.any(1)].any()


def tiles(device, format, chosen=slice(None)):
    for gate_up, down in tile_pairs(device, format)[chosen]:
        rows = max(gate_up.block_m, down.block_m, 32)
        ids = torch.full((2 * rows,), FOREIGN)
        ids[: gate_up.block_m - 1], ids[-5:] = FULL, NARROW
        order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
        assert_agrees(layer_for(device, format, gate_up, down), ids[order].view(rows, 2))


@pytest.mark.parametrize("format", FORMATS)
def test_every_default_tile(arch, format):
    on_amd(arch, tiles, format)


def past_2_gib(device, format):
    pass_for_2_gib(weights=True)
    tiles(device, format, slice(-1, None))


@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_the_widest_tile_with_64_bit_addresses(arch, format):
    on_amd(arch, past_2_gib, format)
