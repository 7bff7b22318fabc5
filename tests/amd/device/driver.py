"""A Triton driver for the test device, so that the product compiles, launches and replays as it would on a card.

CPU tensors are the card's memory.
"""

import struct
from collections import Counter
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import torch

from rtp_llm_mori.kernels.runtime.arch import target_of
from tests.amd.device.kernel import Kernel

launches = Counter()  # by the kernel's name


def install(arch, edit=lambda assembly: assembly):
    """For the rest of this process. Use one architecture in it, since Triton 3.6 keeps the first one's conversions."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    from rtp_llm_mori.kernels.runtime import launch, launch_plan

    triton.knobs.runtime.interpret = False  # which outranks a TRITON_INTERPRET that a test sets later
    utils = SimpleNamespace(
        load_binary=lambda *_: (True, None, 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": target_of(arch).shared_bytes},
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("hip", arch, 64),
        launcher_cls=_Launcher,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    load = CompiledKernel._init_handles

    def load_assembly(compiled):
        load(compiled)
        compiled.function = compiled.function or Kernel(edit(compiled.asm["amdgcn"]), compiled.name, arch)

    CompiledKernel._init_handles = load_assembly
    launch._HIP, launch.current_stream, launch_plan.current_stream = True, lambda: 0, lambda: 0
    _follow_buffers(launch_plan.LaunchPlan)


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _follow_buffers(plan_class):
    """Each piece of scratch is a buffer of its own, and the caller's tensors end where they do, not at the capacity."""
    scratch, call, pieces = plan_class.scratch, plan_class.__call__, WeakKeyDictionary()

    def noting_scratch(plan, *args):
        pieces.setdefault(plan, []).append(buffer := scratch(plan, *args))
        return buffer

    def noting_call(plan, tensors):
        given = {tensor.data_ptr(): _extent(tensor) for tensor in tensors if tensor is not None}
        _Launcher.planned = lambda: given | {piece.data_ptr(): piece.ptr_range() for piece in pieces.get(plan, ())}
        return call(plan, tensors)

    plan_class.scratch, plan_class.__call__ = noting_scratch, noting_call


def _flattened(kinds, args):
    for kind, arg in zip(kinds, args, strict=True):
        if isinstance(kind, tuple):
            if any(part != "constexpr" for part in kind):
                yield from _flattened(kind, arg)
        elif kind != "constexpr":
            yield kind, arg


class _Launcher:
    planned = dict  # gives the sizes of the running plan's buffers by address, which is all that a replay passes

    def __init__(self, source, metadata):
        self._kinds, self._metadata = list(source.signature.values()), metadata

    def __call__(self, x, y, z, stream, kernel, packed_metadata, launch_metadata, enter_hook, exit_hook, *args):
        values, buffers = [], []
        for kind, arg in _flattened(self._kinds, args):
            if kind.startswith("*"):
                address = arg if isinstance(arg, int) else arg.data_ptr()
                buffers.append((address, _extent(arg) if torch.is_tensor(arg) else _Launcher.planned()[address]))
                arg = address
            values.append(struct.pack("f", arg) if kind == "fp32" else arg)
        launches[kernel.program.name] += 1
        unused_scratch = [0, 0]  # Triton's own two
        kernel.launch((x, y, z), self._metadata.num_warps, self._metadata.shared, values + unused_scratch, buffers)
