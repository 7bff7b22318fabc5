"""The kernels that write and check a tag: interpreted on the CPU, run on a GPU, and compiled for every card."""

import pytest
import torch

from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.tag import REFUSED, Tag
from tests.kernels.offline import compile_instead_of_launching
from tests.ranks import interpreting, own_gpu, run_ranks


def a_tag(device, version=5, **fields):
    return Tag(3, 16, torch.tensor([version], dtype=torch.int32, device=device))._replace(**fields)


def roll_call(start):
    device = start()
    from rtp_llm_mori.kernels.tag import Stamp, VoidUnlessAlike

    error_flags, tags = ErrorFlags(device, 4), torch.zeros(3, 4, dtype=torch.int32, device=device)
    stamp, void = Stamp(torch.int32, device), VoidUnlessAlike(1, 3, error_flags.mismatches, torch.bfloat16, device)
    for other, words in [({}, None), ({"layer": 0}, "layer 3 and another in layer 0"), ({"version": 6}, "placement 6")]:
        for rank in range(3):
            stamp(tags[rank], a_tag(device, **other if rank == 2 else {}))
        out = torch.ones(5002, dtype=torch.bfloat16, device=device)
        void(tags, out[1:-1])
        assert out.isnan().tolist() == [False, *[bool(words)] * 5000, False]
        assert words in error_flags.take_mismatch() if words else not error_flags.take_mismatch()


def slices_of_results(start):
    device = start()
    from rtp_llm_mori.kernels.tag import JoinSlices, Stamp

    error_flags = ErrorFlags(device, 4)
    for dtype, width, head in ((torch.bfloat16, 2056, 1), (torch.float16, 3, 8)):
        stamp, join = Stamp(dtype, device), JoinSlices(1, head, width, error_flags.mismatches, dtype, device)
        slices = [torch.randn(head + 3 + (head + 3) % 2, width, device=device).to(dtype) for _ in range(3)]
        for held, words in (
            (5, None),
            (6, "tensor-parallel group 6"),
            (REFUSED, None),
        ):
            for rank, each in enumerate(slices):
                stamp(each, a_tag(device, held=5 if rank else held))
            join(torch.stack(slices), 2, out := slices[0].new_empty(5, width))
            right = torch.cat([each[head:][:2] for each in slices])[:5]
            assert torch.equal(out[2:], right[2:])
            assert torch.equal(out, right) if held == 5 else out[:2].isnan().all()
            assert words in error_flags.take_mismatch() if words else not error_flags.take_mismatch()


@pytest.mark.parametrize("start", [interpreting, pytest.param(own_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scenario", [roll_call, slices_of_results])
def test_another_tag_gives_nan_and_its_reason(scenario, start):
    run_ranks(1, scenario, start)


def compiled_for(arch):
    kernels, cpu = compile_instead_of_launching(arch), torch.device("cpu")
    from rtp_llm_mori.kernels.tag import JoinSlices, Stamp, VoidUnlessAlike

    mismatches = ErrorFlags(cpu, 4).mismatches
    Stamp(torch.bfloat16, cpu)
    VoidUnlessAlike(0, 6, mismatches, torch.bfloat16, cpu)
    JoinSlices(1, 1, 7168, mismatches, torch.bfloat16, cpu)
    assert len(kernels) == 3
    assert "ld.global.v4" in kernels[2].asm["ptx"] if arch == "sm_90" else "load_dwordx4" in kernels[2].asm["amdgcn"]


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_they_compile_and_results_are_copied_by_wide_loads(arch):
    run_ranks(1, compiled_for, arch)
