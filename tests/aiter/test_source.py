"""Our calls and the double, held against a checkout of AITER. It is parsed, since importing it needs ROCm."""

import ast
import csv
import inspect
import os
import re
from pathlib import Path

import pytest
import torch

from rtp_llm_mori.executors.aiter import AITER_EXECUTORS
from rtp_llm_mori.executors.aiter.kernel_table import KernelTable
from rtp_llm_mori.executors.aiter.library import KEYWORDS
from tests.aiter import double

CHECKOUT = os.environ.get("AITER_SOURCE_DIR")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="set AITER_SOURCE_DIR to a checkout of ROCm/aiter")


def text(path):
    return Path(CHECKOUT, path).read_text()


def definition(path, name):
    return next(node for node in ast.parse(text(path)).body if getattr(node, "name", None) == name)


def function(path, name):
    """One that needs only torch."""
    names = {"torch": torch}
    exec(ast.unparse(definition(path, name)), names)
    return names[name]


def test_fused_moe_takes_what_the_double_takes():
    ours = list(inspect.signature(double.Double().fused_moe).parameters)
    arguments = definition("aiter/fused_moe.py", "fused_moe").args
    theirs = [argument.arg for argument in arguments.args]
    assert theirs[:5] == ours[:5] and set(ours[5:]) == set(KEYWORDS) <= set(theirs)

    defaults = dict(zip(theirs[5:], map(ast.unparse, arguments.defaults), strict=True))
    relied_on = {"doweight_stage1": "False", "hidden_pad": "0", "gate_mode": "GateMode.SEPARATED.value"}
    assert relied_on.items() <= defaults.items()


@pytest.mark.parametrize(
    ("path", "lines"),
    [
        ("aiter/fused_moe.py", ["topk -= int(is_ep)", "global_E = expert_mask.numel()", "return nextPow2(M)"]),
        ("aiter/fused_moe.py", ["AITER_CONFIGS.AITER_CONFIG_FMOE_FILE", "import is_flydsl_available"]),
        ("aiter/fused_moe.py", ['"AITER_FLYDSL_FORCE", "1"', '"AITER_XBFLOAT16", "0"']),
        ("aiter/utility/fp4_utils.py", ["def e8m0_shuffle(scale)", "return shuffle_scale(scale)"]),
        ("aiter/utility/dtypes.py", [f'"{arch}": {{"fp8": {dtype}}}' for arch, dtype in double.FP8.items()]),
        ("pyproject.toml", ['write_to = "aiter/_version.py"']),
        ("csrc/include/mx_quant_utils.h", ["kDefaultMxScaleRoundMode = MxScaleRoundMode::RoundUp"]),
    ],
)
def test_the_rules_that_we_rely_on_are_still_there(path, lines):
    assert [line for line in lines if line not in text(path)] == []


def test_the_enums_have_the_members_that_we_name():
    bound = set(re.findall(r'\.value\("(\w+)"', text("csrc/include/rocm_ops.hpp")))
    assert {"Silu", *(executor.quant_type for executor in AITER_EXECUTORS)} <= bound


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fnuz, double.FP4])
def test_the_double_shuffles_weights_as_aiter_does(dtype):
    weights = torch.randint(256, (2, 48, 128), dtype=torch.uint8).view(dtype)
    real = function("aiter/ops/shuffle.py", "shuffle_weight")(weights, layout=(16, 16))
    assert real.is_shuffled and real.dtype == dtype
    assert torch.equal(double.bits(real), double.bits(double.shuffle_weight(weights)))


def test_the_double_shuffles_scales_as_aiter_does():
    scale = torch.randint(256, (512, 24), dtype=torch.uint8)
    assert torch.equal(function("aiter/ops/shuffle.py", "shuffle_scale")(scale), double.e8m0_shuffle(scale))


def test_every_shipped_tuned_row_can_be_read():
    files = [file for file in Path(CHECKOUT, "aiter/configs").rglob("*tuned_fmoe*.csv") if "untuned" not in file.name]
    rows = [KernelTable((row,)) for file in files for row in csv.DictReader(file.read_text().splitlines(), restval="")]
    flags = [
        (row.ignores_the_mask, row.quantizes_in_kernel, row.has_assembly_first_stage, row.splits_k) for row in rows
    ]
    assert all(0 < sum(column) < len(rows) for column in zip(*flags, strict=True))
