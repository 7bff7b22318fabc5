"""Launching the real kernels in place of the double's. Its heap and its handle stay."""

import fcntl
import random
import time
from contextlib import contextmanager
from functools import cache

import numpy as np

from rtp_llm_mori.utils.intmath import round_up
from tests.amd.device.kernel import Kernel
from tests.amd.device.memory import Memory
from tests.amd.device.opcodes import BARRIER, END
from tests.amd.mori.arguments import DeviceState
from tests.mori.double import kernels, machine, native


class SharedMemory(Memory):
    """Other ranks change it too, and each lane may address another rank's buffer."""

    def __init__(self, buffers):
        super().__init__(buffers)
        self._bounds = np.array(self.spans).T

    @contextmanager
    def atomically(self):
        fcntl.lockf(native.heap._file, fcntl.LOCK_EX)
        yield
        fcntl.lockf(native.heap._file, fcntl.LOCK_UN)

    def check(self, addresses, size):
        starts, ends = self._bounds
        outside = ~((starts <= addresses[:, None]) & (addresses[:, None] + size <= ends)).any(1)
        if outside.any():
            super().check(addresses[outside][:1], size)


def run_together(kernel, groups):
    """Workgroups wait for each other and for other ranks, so waves take turns, in a random order, at every loop."""
    waiting = set()
    while groups := [group for group in groups if group]:
        for group in random.sample(groups, len(groups)):
            for wave in random.sample(group, len(group)):
                outcome = BARRIER if wave in waiting else kernel.run(wave, pause_in_loops=True)
                if outcome is END:
                    group.remove(wave)
                elif outcome is BARRIER:
                    waiting.add(wave)
            if group and waiting.issuperset(group):
                group[0].lds.pass_barrier()
                waiting.difference_update(group)
        time.sleep(1e-3)  # so that a rank that only waits leaves the core to the others


def use_real_kernels(path):
    assembly, build_args = path.read_text(), native.build_args
    load = cache(lambda name: Kernel(assembly, name, "gfx942"))

    def with_transport(handle, rdma_block_num, hidden_dim, use_external_inp_buf=-1):
        args = build_args(handle, rdma_block_num, hidden_dim)
        args.is_external = handle.config.use_external_inp_buf if use_external_inp_buf < 0 else use_external_inp_buf
        return args

    def launch(name, blocks, threads, shared_bytes, args):
        kernel, handle, shape = load(name), args.handle, ((blocks, 1, 1), threads // 64, round_up(shared_bytes, 16))
        machine.launches.append((name, blocks, threads // 64, args.rdma_blocks))
        state = handle.device_state = getattr(handle, "device_state", None) or DeviceState(handle)
        block = kernel.pack_arguments(*shape, [state.argument(args, blocks, threads // 64)])
        memory = SharedMemory([*state.buffers(name, args), (block.ctypes.data, block.nbytes)])
        run_together(kernel, list(kernel.workgroups(*shape, block, memory)))

    native.build_args, kernels.launch = with_transport, launch
