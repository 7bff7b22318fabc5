"""The gate after its logits, in one launch with the map to slots and the count. One warp serves one token.

Experts lie in one vector, each group padded to a power of two, and never move: each chosen one stores itself.
Choices are made on int32 keys that sort as the scores do, because a warp finds an integer maximum in one instruction.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from rtp_llm_mori.kernels.runtime import pdl
from rtp_llm_mori.kernels.runtime.arch import target_of
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.spec.gate_rule import GateRule
from rtp_llm_mori.spec.layer_spec import probe

# Both are below the key of any number. The nth to be chosen gets CHOSEN + n, which is below BARRED.
CHOSEN = tl.constexpr(-(2**31) + 1)
BARRED = tl.constexpr(-(2**31) + 2**14)
_INDEX = tl.constexpr(2**13 - 1)  # the bits of a float32 that no float16 or bfloat16 uses


@triton.jit
def _mirrored(bits: tl.tensor) -> tl.tensor:
    """Negative floats sort backwards as integers. This mends that, and undoes itself."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    """NaN counts as the largest, as in torch, so that it is chosen and shows in its token's weights."""
    return _mirrored(tl.where(x == x, x, float("inf")).to(tl.int32, bitcast=True))


@triton.jit
def _number(key: tl.tensor) -> tl.tensor:
    return _mirrored(key).to(tl.float32, bitcast=True)


@triton.jit
def _choose(keys: tl.tensor, index: tl.tensor, COUNT: tl.constexpr, DISTINCT: tl.constexpr) -> tl.tensor:
    """Mark the largest keys, in order. Of equal ones, the lowest index goes first."""
    for place in range(COUNT):
        best = keys == tl.max(keys, 0, keep_dims=True)
        if not DISTINCT:
            best = -index == tl.max(tl.where(best, -index, CHOSEN), 0, keep_dims=True)
        keys = tl.where(best, CHOSEN + place, keys)
    return keys


@triton.jit
def _in_best_groups(keys: tl.tensor, KEPT: tl.constexpr, BEST: tl.constexpr, DISTINCT: tl.constexpr) -> tl.tensor:
    """Bar all but `KEPT` rows of `keys`."""
    merit = tl.max(keys, 1, keep_dims=True)
    if BEST == 2:
        is_first = keys == merit
        second = tl.max(tl.where(is_first, BARRED, keys), 1, keep_dims=True)
        second = tl.where(tl.sum(is_first.to(tl.int32), 1, keep_dims=True) > 1, merit, second)
        merit = tl.where(merit == BARRED, BARRED, _key(_number(merit) + _number(second)))
    kept = _choose(merit, tl.arange(0, keys.shape[0])[:, None], KEPT, DISTINCT) < BARRED
    return tl.where(kept, keys, BARRED).reshape(keys.shape[0] * keys.shape[1])


@triton.jit
def _scores(x: tl.tensor, SCORING: tl.constexpr, NORMALIZED: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        scores = tl.exp(x - _number(tl.max(_key(x))))
        if NORMALIZED:
            scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = 1 / (1 + tl.exp(-x))
    else:
        small = tl.exp(-tl.abs(x))  # 1 + small would lose its digits, so there a series stands in for the log
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
        scores = tl.sqrt(tl.where(x > 0, x, 0) + tl.where(small < 1 / 32, series, tl.log(1 + small)))
    return scores


# With no pointer known to be aligned, loads and the scattered stores get one layout, and nothing is shuffled between.
@triton.jit(
    do_not_specialize=["stride", "first_row", "sharers"],
    do_not_specialize_on_alignment=[
        "logits", "bias", "weights", "ids", "table", "counts", "real_rows", "shared_slots", "shared_weights"
    ],
)  # fmt: skip
def choose_experts(
    logits: tl.tensor, stride: tl.tensor, bias: tl.tensor, weights: tl.tensor, ids: tl.tensor,
    table: tl.tensor, counts: tl.tensor, real_rows: tl.tensor, first_row: tl.tensor,
    shared_slots: tl.tensor, sharers: tl.tensor, shared_weights: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SCORING: tl.constexpr, RENORMALIZE: tl.constexpr, SCALE: tl.constexpr,
    GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = EXPERTS // GROUPS
    BY_LOGITS: tl.constexpr = bias is None and GROUP_BEST == 1  # every scoring keeps their order
    DISTINCT: tl.constexpr = BY_LOGITS and logits.dtype.element_ty.primitive_bitwidth == 16
    row = tl.program_id(0).to(tl.int64)
    PADDED_GROUPS: tl.constexpr = triton.next_power_of_2(GROUPS)
    PADDED_SIZE: tl.constexpr = triton.next_power_of_2(SIZE)
    lane = tl.arange(0, PADDED_GROUPS * PADDED_SIZE)
    group, member = lane // PADDED_SIZE, lane % PADDED_SIZE
    exists = (group < GROUPS) & (member < SIZE)
    expert = group * SIZE + member
    first = row * (TOP_K if shared_slots is None else TOP_K + 1)
    pdl.wait(PDL)
    pdl.release(PDL)

    # Every load comes first, so that their waits overlap.
    x = tl.load(logits + row * stride + expert, exists, float("-inf")).to(tl.float32)
    correction = 0.0 if bias is None else tl.load(bias + expert, exists, 0).to(tl.float32)
    slot = expert if table is None else tl.load(table + expert, exists)
    real_left = 0 if counts is None else tl.load(real_rows) - first_row - tl.program_id(0)
    if shared_slots is not None:
        shared_slot = tl.load(shared_slots + tl.program_id(0) % sharers)
        shared_weight = 1.0 if shared_weights is None else tl.load(shared_weights + row).to(tl.float32)

    scores = _scores(x, SCORING, not (BY_LOGITS and RENORMALIZE))
    keys = _key(x if BY_LOGITS else scores + correction)
    if DISTINCT:  # the index fits in the key, which halves the work of choosing
        keys = (keys | _INDEX) - expert
    keys = tl.where(exists, keys, BARRED)
    if GROUPS > 1:
        keys = _in_best_groups(keys.reshape(PADDED_GROUPS, PADDED_SIZE), KEPT_GROUPS, GROUP_BEST, DISTINCT)
    keys = _choose(keys, lane, TOP_K, DISTINCT)
    chosen = keys < BARRED
    place = tl.where(chosen, keys, CHOSEN) - CHOSEN
    tl.store(ids + first + place, slot, chosen)
    factor = SCALE / (tl.sum(tl.where(chosen, scores, 0)) + 1e-20) if RENORMALIZE else SCALE
    tl.store(weights + first + place, scores * factor, chosen)
    if shared_slots is not None:
        tl.store(ids + first + TOP_K, shared_slot)
        tl.store(weights + first + TOP_K, shared_weight)
    if counts is not None:
        tl.atomic_add(counts + expert, 1, tl.where(chosen, real_left, 0) > 0, sem="relaxed")


@cache
def launch_for(rule: GateRule, device: torch.device, *specialised_on: object) -> Launch:
    pdl = target_of(probe(device).arch).hopper
    warps = min(max(rule.expert_num // 1024, 1), 8)
    options = {"launch_pdl": True} if pdl else {}
    return Launch(choose_experts, (*rule, pdl), num_warps=triton.next_power_of_2(warps), **options)
