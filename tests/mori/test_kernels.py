"""The Triton kernels around a MoRI round: interpreted on the CPU, run on a GPU, and compiled for AMD cards."""

from itertools import product

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory
from rtp_llm_mori.executors.triton import TritonExperts
from rtp_llm_mori.formats import Quantization, fp8, mxfp4
from rtp_llm_mori.routers.mori import router
from rtp_llm_mori.routers.mori.packing import FusedPacking
from rtp_llm_mori.spec.layer_spec import probe
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.strategy import select
from rtp_llm_mori.wire import Wire
from tests.mori import double
from tests.mori.layers import Layer, small_case, small_config
from tests.ranks import interpreting, own_gpu, run_ranks


def interpreted():
    """Makes CPU tensors take the kernels that a GPU's do."""
    device = interpreting()
    from rtp_llm_mori.kernels import wire

    router.packing_for, Wire._kernels = FusedPacking, wire
    return device


anywhere = pytest.mark.parametrize("start", [interpreted, pytest.param(own_gpu, marks=pytest.mark.gpu)])


def awkward_tokens(width, dtype):
    x = torch.randn(6, width, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 3, 6)[:, None]
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    x[0, :32], x[1, :32], x[2, :32] = 0, torch.cat([ties, -ties]).repeat(2), torch.linspace(-6.1, 3, 32)
    x[4, 1], x[5, 40] = torch.nan, -torch.inf
    return x.to(dtype)


def through_the_wire(start):
    device = start()
    for quantization, (width, dtype) in product(Quantization, [(96, torch.float16), (2880, torch.bfloat16)]):
        arch = probe(device).arch if device.type == "cuda" else "gfx950"
        wire = Wire(small_case(arch=arch, device=device, dtype=dtype, hidden_size=width), quantization, False)
        wire.warmup()
        x = awkward_tokens(width, dtype)
        assert wire.encode(Rows(x[:0].to(device), None, None)).x.shape[0] == 0
        sent = wire.encode(Rows(x.to(device), None, None))
        codes, scale = sent.x.cpu(), sent.scale.cpu()
        if quantization is Quantization.MXFP4:
            twin_codes, twin_scale = mxfp4.quantize_mxfp4(x, clip=False)
            assert torch.equal(codes[:4], twin_codes[:4]) and torch.equal(scale, twin_scale)
            expected = mxfp4.dequantize_mxfp4(codes, scale)
        else:
            expected = fp8.dequantize_fp8(codes, scale)
            assert ((expected - x).norm(dim=1) < 0.05 * x.float().norm(dim=1))[:4].all()
        for count in (None, torch.tensor([6], dtype=torch.int32, device=device)):
            arrived = wire.decode(sent._replace(count=count)).x.cpu()
            # The interpreter flushes what is subnormal in the narrower type.
            torch.testing.assert_close(arrived[:4], expected[:4].to(dtype), rtol=0, atol=1e-7)
            assert not arrived[4:].isfinite().all(1).any()


@anywhere
def test_the_fused_wire_agrees_with_plain_torch(start):
    run_ranks(1, through_the_wire, start)


def an_id_past_the_last_expert():
    interpreted()
    double.install()
    select.EXECUTORS = (TritonExperts,)
    with FusedMoeFactory(small_config(executor="triton", expert_num=4, max_tokens_per_rank=8)) as factory:
        layer = Layer(factory)
        layer.moe._inputs.refusal = lambda *_: None  # a GPU's ids are not read
        x, weights, ids = layer.batch(3)
        ids[0] = 2**32 if dist.get_rank() == 0 else -1
        try:
            with factory.step(3):
                out = layer.moe(x, weights, ids)
        except ValueError as error:
            message = str(error)
        else:
            message = None
        assert layer.is_right((x[1:], weights[1:], ids[1:]), out[1:])
        with pytest.raises(RuntimeError, match="past the last expert"):
            layer.works()
        return bool(out[0].isnan().all()), message


@double.needs_wheel
def test_with_tritons_experts_a_bad_id_spoils_its_token_alone_and_raises_on_the_sender():
    (spoilt, message), bystander = run_ranks(3, an_id_past_the_last_expert)[:2]
    assert spoilt and "past the last expert" in message
    assert bystander == (False, None)


def compiled_for(arch):
    import triton
    from triton.backends.compiler import GPUTarget

    from rtp_llm_mori.kernels import wire

    fp8, tile = "*fp8e4b8" if arch == "gfx942" else "*fp8e4nv", {"TILE": wire.TILE}
    for kernel, types, constants in (
        (wire.pack_blocks, "*bf16 *u8 *u8 i32", tile),
        (wire.expand_rows, "*u8 *u8 *i32 *bf16", {"WIDTH": 2880, "BLOCK": 32, **tile}),
        (wire.expand_rows, f"{fp8} *fp32 *i32 *bf16", {"WIDTH": 7168, "BLOCK": 128, **tile}),
    ):
        signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assembly = triton.compile(source, GPUTarget("hip", arch, 64), {"num_warps": 4}).asm["amdgcn"]
        assert arch in assembly and ".vgpr_spill_count: 0" in assembly


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_kernels_compile_for_amd_cards_without_spills(arch):
    run_ranks(1, compiled_for, arch)
