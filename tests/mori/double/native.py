"""Stands in for `mori.cpp`: the heap's API, and an op's handle with the buffers that the real one allocates."""

from types import SimpleNamespace

import numpy as np

from tests.mori.double.heap import Heap, Violation, abort, unique_id
from tests.mori.double.machine import machine

MORI_SHMEM_INIT_WITH_MPI_COMM, MORI_SHMEM_INIT_WITH_UNIQUEID = 0, 1
heap = None


def _enum(*names):
    """MoRI subclasses these, which `enum.Enum` forbids."""
    kind = type("Enum", (), {})
    for value, name in enumerate(names):
        member = kind()
        member.name, member.value = name, value
        setattr(kind, name, member)
    return kind


EpDispatchCombineKernelType = _enum("IntraNode", "InterNode", "InterNodeV1", "InterNodeV1LL", "AsyncLL", "IntraNodeLL")
EpDispatchCombineQuantType = _enum("None_", "Fp8DirectCast", "Fp8BlockwiseQuant", "Fp4BlockwiseQuant")
shmem_get_unique_id = unique_id


def _running():
    return heap or abort("shmem is not initialised")


def load_shmem_module(path):
    return 0


def shmem_init_attr(flags, rank, nranks, unique_id):
    global heap
    if flags != MORI_SHMEM_INIT_WITH_UNIQUEID or len(unique_id) != 128 or not 0 <= rank < nranks:
        return -1
    heap = heap or Heap(rank, nranks, unique_id)  # a second call does nothing, whatever it asks for
    return 0


def shmem_finalize():
    global heap
    _running()
    heap = None
    return 0


def shmem_module_init(module):
    _running()


def shmem_mype():
    return _running().rank


def shmem_npes():
    return _running().ranks


def shmem_malloc(size):
    offset = _running().allocate(size)
    return 0 if offset is None else heap.base + offset


def shmem_free(address):
    del _running().blocks[address - heap.base]


class EpDispatchCombineConfig(SimpleNamespace):
    def max_num_tokens_to_recv(self):
        return self.world_size * self.max_num_inp_token_per_rank


class EpDispatchCombineHandle:
    def __init__(self, config, cco_comm_ptr):
        self.config, self.heap, self.offsets = config, _running(), {}
        self.across_nodes = config.kernel_type is EpDispatchCombineKernelType.InterNodeV1
        if config.gpu_per_node & (config.gpu_per_node - 1) or config.world_size % config.gpu_per_node:
            abort(f"gpu_per_node is {config.gpu_per_node}, for {config.world_size} ranks")
        self._check()
        self.sizes = self._sizes()
        for name, size in self.sizes.items():
            if (offset := heap.allocate(size)) is None:
                abort("out of static heap memory")
            self.offsets[name] = offset
            self.buffer(name, config.rank)[:] = 0
        self.count = np.zeros(1, np.int32)
        self.args = SimpleNamespace(tokens=0)  # of the latest call
        self.in_flight = None  # what dispatch leaves for combine
        self.rounds = self.tokens_combined = 0

    def __del__(self):
        for offset in self.offsets.values():
            del self.heap.blocks[offset]

    def buffer(self, name, rank, dtype=np.uint8):
        return self.heap.view(rank, self.offsets[name], dtype, self.sizes[name] // np.dtype(dtype).itemsize)

    def address(self, name):
        return self.heap.base + self.offsets[name] if name in self.offsets else 0

    def _check(self):
        config, k = self.config, self.config.num_experts_per_token
        per_node = machine.ranks_per_node or config.world_size
        rules = {
            "the op's ranks are the heap's": (config.rank, config.world_size) == (heap.rank, heap.ranks),
            "top-k is below the wave size": k < 64,
            "the slot map holds top-k entries a token": k <= config.world_size * config.num_experts_per_rank,
            "there is no receive cap": config.max_total_recv_tokens == 0,
        }
        if self.across_nodes:
            rules["gpu_per_node ranks share a node"] = per_node % config.gpu_per_node == 0
            rules["the capacity is a multiple of 64"] = config.max_num_inp_token_per_rank % 64 == 0
            rules["nodes do not outnumber top-k"] = config.world_size // config.gpu_per_node <= k
        else:
            rules["IntraNode has at most 8 ranks, on one node"] = config.world_size <= min(8, per_node)
        require(rules)

    def _sizes(self):
        config = self.config
        ranks, tokens, rows = config.world_size, config.max_num_inp_token_per_rank, config.max_num_tokens_to_recv()
        nodes, route = ranks // config.gpu_per_node, 4 * config.num_experts_per_token
        token, scale = config.hidden_dim * config.max_token_type_size, config.scale_dim * config.scale_type_size
        packet = token + 2 * route + 4 + scale
        sizes = {"combine_in": rows * packet, "dispatch_out": rows * token, "combine_out": tokens * token}
        if self.across_nodes:
            sizes |= {"dispatch_in": nodes * tokens * packet, "staging": 2 * nodes * tokens * packet}
            sizes |= {"dispatch_staging": tokens * packet}
        sizes |= dict.fromkeys(["weights_in", "weights", "weights_out", "ids_in", "ids"], rows * route)
        sizes |= dict.fromkeys(["scales_in", "scales"] if scale else [], rows * scale)
        sizes |= {"received": 8 * ranks, "sent": 8 * ranks, "atomics": 32 * ranks, "node_received": 8 * nodes}
        sizes |= {"next_row": 4, "sources": 4 * rows * config.num_experts_per_rank}
        return sizes | {"barrier": 64 * ranks, "chunk_flags": 8 * nodes * tokens}


def require(rules):
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise Violation(f"MoRI requires that {', and that '.join(broken)}")


def get_handle_info(handle):
    blockwise = {"fp8_blockwise_combine_scale_dim": 0, "fp8_blockwise_combine_scale_type_size": 0}
    return blockwise | {"multi_processor_count": machine.num_sms}


def get_dispatch_output_ptrs(handle, has_scales):
    return *map(handle.address, ("dispatch_out", "weights", "scales", "ids")), handle.count.ctypes.data


def get_combine_output_ptrs(handle, has_weights):
    return handle.address("combine_out"), handle.address("weights_out")


def get_registered_combine_input_buffer(handle, hidden_dim):
    config = handle.config
    width = hidden_dim if hidden_dim > 0 else config.hidden_dim
    return handle.address("combine_in"), config.max_num_tokens_to_recv(), width


def get_cur_rank_num_token(handle):
    return handle.args.tokens


def prepare_inference_args(handle, inp_ptr, dtype, num_tokens, weight_ptr, scale_ptr, indices_ptr):
    handle.args = SimpleNamespace(x=inp_ptr, tokens=num_tokens, weights=weight_ptr, scales=scale_ptr, ids=indices_ptr)


def build_args(handle, rdma_block_num, hidden_dim, use_external_inp_buf=-1):
    if not 0 < hidden_dim <= handle.config.hidden_dim:
        abort(f"a row is {hidden_dim} wide")
    return SimpleNamespace(**vars(handle.args), handle=handle, rdma_blocks=rdma_block_num, width=hidden_dim)


def _unsupported(*args):
    raise Violation("this call synchronises the device or does nothing, and a router has no use for it")


launch_reset = get_dispatch_src_token_pos = _unsupported
get_dispatch_sender_token_idx_map = get_dispatch_receiver_token_idx_map = _unsupported
