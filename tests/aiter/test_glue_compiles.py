"""Our kernels around AITER compile for the cards that it runs on."""

import os

import pytest

from tests.ranks import run_ranks


def compiled(arch):
    os.environ.pop("TRITON_INTERPRET", None)
    import triton
    from triton.backends.compiler import GPUTarget

    from rtp_llm_mori.kernels import aiter_glue

    pointers = {"ids": "*i32", "count": "*i32", "new_ids": "*i32", "new_count": "*i32", "flags": "*i32"}
    pointers |= {"weights": "*fp32", "new_weights": "*fp32", "results": "*bf16", "out": "*bf16"}
    pointers |= {"load": "*i64", "real_rows": "*i32"}
    wide = {"WIDTH": 7168, "COLUMNS": aiter_glue.COLUMNS}
    common, assembly = {"TOP_K": 8, "SLOTS": 16, "ROWS": 16}, []
    for kernel, constants in (
        (aiter_glue.merge_routes, common | {"NEW_K": 9}),
        (aiter_glue.deliver_results, common | wide),
        (aiter_glue.mark_faults, common | wide),
    ):
        types = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, types, constants)
        assembly.append(triton.compile(source, target=GPUTarget("hip", arch, 64)).asm["amdgcn"])
    return assembly


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_they_compile_without_spilling(arch):
    for assembly in run_ranks(1, compiled, arch)[0]:
        assert arch in assembly and ".vgpr_spill_count: 0" in assembly
