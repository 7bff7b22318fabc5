"""MoRI's dispatch and combine, with the real kernels' protocol: ranks write to and read from each other's heaps."""

import re
from types import SimpleNamespace

import numpy as np
import torch

from tests.mori.double.heap import Violation, memory, spin
from tests.mori.double.machine import machine
from tests.mori.double.native import require

POISON = 0xFF  # NaN in every dtype that MoRI adds
ITEM_SIZES = {"f32": 4, "bf16": 2, "fp8_fnuz": 1, "fp8_ocp": 1, "fp4": 1}
NOT_BUILT = {"gfx942": ("fp8_ocp", "fp4"), "gfx950": ("fp8_fnuz",)}
KERNEL = re.compile(rf"Ep(\w+?)_({'|'.join(ITEM_SIZES)})(_p2p|_nop2p)?")
# InterNodeV1 launches these around the two kernels that do the double's work.
AUXILIARY = ("DispatchCopyToStaging", "CombineSync", "CombineSyncBarrier", "CombineAll")
shuffler = np.random.default_rng(0)


class Module:
    def __init__(self, path):
        self._module = SimpleNamespace(value=1)

    def get_function(self, name):
        def launch_struct(grid, block, shared_bytes, stream, args):
            launch(name, grid[0], block[0], shared_bytes, args)

        return SimpleNamespace(_func=name, launch_struct=launch_struct)


def launch_multi(names, grids, blocks, shared_bytes, stream, args):
    for each in zip(names, grids, blocks, shared_bytes, strict=True):
        launch(*each, args)


def launch(name, blocks, threads, shared_bytes, args):
    kernel, dtype, transport = KERNEL.fullmatch(name).groups()
    if dtype in NOT_BUILT[machine.arch] or not 0 < threads <= 1024 or shared_bytes > 65536 or blocks < 1:
        raise RuntimeError(f"HIP cannot launch {name} with {blocks} blocks of {threads} and {shared_bytes} B of LDS")
    if kernel in AUXILIARY:
        return
    handle, config = args.handle, args.handle.config
    machine.launches.append((name, blocks, threads // 64, args.rdma_blocks))
    require(
        {
            "all blocks are resident at once": blocks <= machine.num_sms,
            "RDMA blocks are some but not all": not handle.across_nodes or 0 < args.rdma_blocks < blocks,
            "tokens fit the capacity": args.tokens <= config.max_num_inp_token_per_rank,
            "elements fit max_token_type_size": ITEM_SIZES[dtype] <= config.max_token_type_size,
            "dispatch and combine alternate": (handle.in_flight is None) == kernel.startswith("Dispatch"),
        }
    )
    args.row_bytes = args.width * ITEM_SIZES[dtype]
    args.id_rows = _read(args.ids, args.tokens, 4 * config.num_experts_per_token).view(np.int32)
    if kernel == "DispatchIntraNodeLLKernel":
        require({"top-k is at most 8": config.num_experts_per_token <= 8, "there are 3 warps": threads >= 3 * 64})
    if kernel in ("DispatchIntraNodeKernel", "DispatchIntraNodeLLKernel", "DispatchInterNodeV1Kernel"):
        dispatch(handle, args)
    elif kernel in ("CombineIntraNodeKernel", "CombineInterNodeV1Kernel"):
        combine(handle, args, {"f32": torch.float32, "bf16": torch.bfloat16}[dtype], zero_copy=transport == "_p2p")
    else:
        raise Violation(f"the double has no {name}")


def dispatch(handle, args):
    config, ids = handle.config, args.id_rows
    me, ranks, route = config.rank, range(config.world_size), 4 * config.num_experts_per_token
    owners = np.where(ids < 0, -1, ids // config.num_experts_per_rank)
    if handle.across_nodes:
        require({"ids are in range": (owners < config.world_size).all(), "weights go": args.weights or not len(ids)})
    payload = {"dispatch_out": _read(args.x, args.tokens, args.row_bytes), "ids": ids.view(np.uint8)}
    if args.weights:
        payload["weights"] = _read(args.weights, args.tokens, route)
    if args.scales:
        payload["scales"] = _read(args.scales, args.tokens, config.scale_dim * config.scale_type_size)

    # Nothing here waits for the receiver: only its last combine keeps these writes off rows in use.
    sent, room = {}, max(1, config.max_num_tokens_to_recv() // machine.undersized)
    for peer in shuffler.permutation(len(ranks)):
        tokens = shuffler.permutation(np.flatnonzero((owners == peer).any(1)))
        first = handle.heap.fetch_add(handle.buffer("next_row", peer, np.int32), len(tokens))
        tokens = tokens[: max(0, room - first)]
        for name, rows in payload.items():
            _rows(handle, name, peer, rows.shape[1])[first : first + len(tokens)] = rows[tokens]
        sent[int(peer)] = first, tokens
    for peer in ranks:
        handle.buffer("received", peer, np.int32)[me] = len(sent[peer][1]) + 1
    signals = handle.buffer("received", me, np.int32)[: len(ranks)]
    spin(signals.all)
    count = int(signals.sum()) - len(ranks)
    handle.count += count
    signals[:] = handle.buffer("next_row", me, np.int32)[0] = 0

    handle.in_flight = SimpleNamespace(sent=sent, ids=ids.copy(), row_bytes=args.row_bytes)
    # Every peer has finished the last combine by now, so what it read is worthless.
    handle.buffer("combine_in", me)[: count * config.hidden_dim * config.max_token_type_size] = POISON


def combine(handle, args, dtype, zero_copy):
    config, flight, count = handle.config, handle.in_flight, int(handle.count[0])
    me, own_buffer = config.rank, args.x == handle.address("combine_in")
    require(
        {
            "the input is MoRI's own buffer exactly when combine is zero-copy": own_buffer == zero_copy,
            "combine gets the ids that dispatch got": not handle.across_nodes or (args.id_rows == flight.ids).all(),
        }
    )
    if not zero_copy:
        _rows(handle, "combine_in", me, args.row_bytes)[:count] = _read(args.x, count, args.row_bytes)
    # Weights are never applied. They are summed like the results, and returned beside them.
    route = 4 * config.num_experts_per_token
    _rows(handle, "weights_in", me, route)[:count] = _read(args.weights, count, route) if args.weights else POISON
    handle.buffer("weights_out", me)[: handle.tokens_combined * route] = POISON
    # Past the barrier, peers may overwrite what arrived. Ids and weights stay, and look valid.
    _rows(handle, "dispatch_out", me, flight.row_bytes)[:count] = POISON
    out = _rows(handle, "combine_out", me, args.row_bytes)
    out[: handle.tokens_combined] = POISON
    handle.in_flight, handle.tokens_combined, handle.rounds = None, args.tokens, handle.rounds + 1
    for peer in range(config.world_size):
        handle.buffer("barrier", peer, np.int64)[me] = handle.rounds
    flags = handle.buffer("barrier", me, np.int64)[: config.world_size]
    spin(lambda: (flags == handle.rounds).all())
    handle.count[0] = 0
    if not args.tokens:
        return

    # Sums run in float32. Across nodes, each node's is rounded before it travels.
    per_node = config.gpu_per_node if handle.across_nodes else config.world_size
    sums = torch.zeros(config.world_size // per_node, args.tokens, args.width)
    weights = np.zeros((args.tokens, config.num_experts_per_token), np.float32)
    for peer, (first, tokens) in sorted(flight.sent.items()):
        if len(tokens):
            weights[tokens] += _rows(handle, "weights_in", peer, route)[first : first + len(tokens)].view(np.float32)
            results = _rows(handle, "combine_in", peer, args.row_bytes)[first : first + len(tokens)]
            sums[peer // per_node, tokens] += torch.from_numpy(results).view(dtype)
    out[: args.tokens] = sums.to(dtype).float().sum(0).to(dtype).view(torch.uint8).numpy()
    if args.weights:
        _rows(handle, "weights_out", me, route)[: args.tokens] = weights.view(np.uint8)


def _read(address, rows, row_bytes):
    return memory(address, rows * row_bytes).reshape(rows, row_bytes)


def _rows(handle, name, rank, row_bytes):
    buffer = handle.buffer(name, rank)
    return buffer[: len(buffer) // row_bytes * row_bytes].reshape(-1, row_bytes)
