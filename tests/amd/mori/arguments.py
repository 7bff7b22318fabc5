"""The one argument of MoRI's kernels, `EpDispatchCombineArgs`, made from the double's handle."""

import struct

import numpy as np

from tests.mori.double.kernels import ITEM_SIZES, KERNEL

SYMMETRIC_OBJECT_WORDS = 18  # of `SymmMemObj`, which starts with its address, its peers' twice, and its size
# The pointers after the caller's, in order. A starred one is a `SymmMemObjPtr`, and "-" is unused within a node.
POINTERS = """
    *dispatch_out *combine_in *combine_out  *- *- *- *- *- *-  *- *- *- *- *-
    *weights_in *weights *weights_out *scales_in *scales *ids_in *ids *received *sent *atomics
    dispatch_barrier combine_barrier sent_counts - - - - - *next_row *sources destinations count - *barrier round
    *- - *- - - - - -
""".split()  # noqa: SIM905


class DeviceState:
    """What the real handle keeps on the card beside the heap's buffers."""

    def __init__(self, handle):
        config, ranks = handle.config, range(handle.config.world_size)
        slots = config.max_num_tokens_to_recv() * config.num_experts_per_rank
        counters = ("dispatch_barrier", "combine_barrier", "sent_counts")
        self._arrays = {name: np.zeros(len(ranks), np.int32) for name in counters}
        self._arrays |= {
            "destinations": np.zeros(slots, np.int32),
            "round": np.ones(1, np.int64),
            "count": handle.count,
        }
        self._heap = []
        for name, size in handle.sizes.items():
            peers = np.array([handle.buffer(name, rank).ctypes.data for rank in ranks])
            described = np.zeros(SYMMETRIC_OBJECT_WORDS, np.int64)
            described[:4] = handle.address(name), peers.ctypes.data, peers.ctypes.data, size
            self._arrays |= {name: described, f"peers of {name}": peers}
            self._heap += [(int(address), size) for address in peers]

    def argument(self, args, blocks, warps):
        config = args.handle.config
        sizes = (args.width, config.scale_dim, config.scale_type_size, config.max_token_type_size)
        routing = (config.max_num_inp_token_per_rank, config.num_experts_per_rank, config.num_experts_per_token, 0)
        kind = (args.is_external, config.kernel_type.value, config.gpu_per_node, 0, 1, 0, 0)
        numbers = (config.rank, config.world_size, *sizes, *routing, warps, blocks, *kind)
        pointers = [args.ids, args.x, 0, args.weights, args.scales]
        for field in POINTERS:
            array = self._arrays.get(field.lstrip("*"))
            pointers += [0] * field.startswith("*") + [0 if array is None else array.ctypes.data]
        return struct.pack(f"23i{len(pointers)}Q", *numbers, 0, args.rdma_blocks, 0, args.tokens, *pointers)

    def buffers(self, kernel, args):
        """The addresses and sizes of all that this launch may touch."""
        config = args.handle.config
        rows, route = (
            args.tokens if "Dispatch" in kernel else int(args.handle.count[0]),
            4 * config.num_experts_per_token,
        )
        given = [
            (args.ids, args.tokens * route),
            (args.x, rows * args.width * ITEM_SIZES[KERNEL.fullmatch(kernel)[2]]),
            (args.weights, rows * route),
            (args.scales, rows * config.scale_dim * config.scale_type_size),
        ]
        own = [(array.ctypes.data, array.nbytes) for array in self._arrays.values()]
        return [*(buffer for buffer in given if buffer[0]), *own, *self._heap]
