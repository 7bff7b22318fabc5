"""A checkout of AITER as far as a CPU can run it: its own Python chooses and calls, and every launch is a mock."""

import csv
import logging
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from tests.aiter import double

FOLDER = os.environ.get("AITER_SOURCE_DIR")
REAL = ("fused_moe", "ops.shuffle", "ops.flydsl.moe_common", "ops.flydsl.mxfp4_kname", "ops.flydsl.moe_kernels")
PACKAGES = ("aiter", "aiter.ops", "aiter.ops.flydsl", "aiter.ops.opus")


def text(path):
    return Path(FOLDER, path).read_text()


def shipped_rows():
    files = [file for file in Path(FOLDER, "aiter/configs").rglob("*tuned_fmoe*.csv") if "untuned" not in file.name]
    rows = [row for file in sorted(files) for row in csv.DictReader(file.read_text().splitlines(), restval="")]
    return [row for row in rows if row.get("_tag") != "flydsl_fallback"]


class Mocks:
    """Finds and loads what would need ROCm."""

    def find_spec(self, name, path, target=None):
        is_real = name.removeprefix("aiter.") in REAL or name.startswith("aiter.ops.opus.moe_stage2_a8w4")
        return ModuleSpec(name, self, is_package=True) if name.startswith(("aiter", "flydsl")) and not is_real else None

    def create_module(self, spec):
        folders = [str(Path(FOLDER, *spec.name.split(".")))] if spec.name in PACKAGES else []
        return MagicMock(name=spec.name, __path__=folders, __spec__=spec)

    def exec_module(self, module):
        pass


def install(arch, scratch):
    """For the rest of the process. Returns one mock under which the GEMMs' launches are recorded."""
    sys.meta_path.insert(0, Mocks())
    sys.path.append(FOLDER)  # for its csrc
    aiter, chip = import_module("aiter"), import_module("aiter.jit.utils.chip_info")
    aiter.ActivationType, aiter.QuantType, aiter.logger = (
        double.ActivationType,
        double.QuantType,
        logging.Logger("", 50),
    )
    names = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "i32": "int32", "i8": "int8", "i4x2": "int4"}
    dtypes = {name: getattr(torch, dtype) for name, dtype in names.items()}
    aiter.dtypes = SimpleNamespace(**dtypes, fp8=double.FP8[arch], fp4x2=double.FP4, fp8_e8m0=double.E8M0)
    aiter.moe_sorting_opus_get_workspace_size.return_value = 0
    aiter.fused_dynamic_mxfp8_quant_moe_sort = lambda x, **_: (x.to(aiter.dtypes.fp8), None)
    import_module("aiter._version").__version__ = "0.1.20"
    import_module("aiter.jit.utils.torch_guard").torch_compile_guard = lambda **_: lambda function: function
    import_module("aiter.jit.core").AITER_CONFIGS.AITER_CONFIG_FMOE_FILE = _merged_table(scratch)
    import_module("aiter.ops.flydsl.grouped_moe_gfx1250").grouped_gemm_gfx1250_a8w4 = lambda *_, **__: None
    chip.get_gfx = chip.get_gfx_runtime = lambda: arch
    chip.get_cu_num = lambda: {"gfx942": 304, "gfx950": 256}[arch]
    chip.gfx_from_cu_num = lambda count: "gfx950" if count == 256 else "gfx942"

    for file in Path(FOLDER, "aiter/ops/opus").glob("moe_stage2_a8w4*.py"):  # or their package would mock them
        import_module(f"aiter.ops.opus.{file.stem}")

    launches, flydsl = MagicMock(), import_module("aiter.ops.flydsl.moe_kernels")
    aiter.moe_cktile2stages_gemm1, aiter.moe_cktile2stages_gemm2 = launches.ck_tile_1, launches.ck_tile_2
    launches.flydsl_1.side_effect = lambda out, **_: out
    for module in (flydsl, aiter.ops.flydsl):
        module.flydsl_moe_stage1, module.flydsl_moe_stage2 = launches.flydsl_1, launches.flydsl_2
    return launches


def _merged_table(scratch):
    rows, path = shipped_rows(), Path(scratch, "tuned_fmoe.csv")
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row), restval=0)
        writer.writeheader()
        # As AITER merges them: a missing number is 0, and a missing name or tag is empty.
        filled = ({name: cell for name, cell in row.items() if cell or "Name" in name} for row in rows)
        writer.writerows({"_tag": ""} | row for row in filled)
    return str(path)
