"""What happens to a tile's sums before they are stored: row scales, biases and the activation."""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(x / CAP). Near zero the sigmoid's form would cancel, so there it is a series."""
    if CAP > 0:
        ratio = x * (1 / CAP)
        square = ratio * ratio
        series = x + x * square * (square * (2 / 15) - 1 / 3)
        x = tl.where(square < 1 / 64, series, 2 * CAP * _sigmoid(2 * ratio) - CAP)
    return x


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, PARAMS: tl.constexpr) -> tl.tensor:
    if PARAMS.activation == "silu_then_clamp":
        gate *= _sigmoid(gate)
    if PARAMS.limit is not None:
        gate = tl.minimum(gate, PARAMS.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -PARAMS.limit, PARAMS.limit, tl.PropagateNan.ALL)
    if PARAMS.activation == "silu":
        gate *= _sigmoid(gate)
    elif PARAMS.activation == "gpt_oss":
        gate *= _sigmoid(PARAMS.alpha * gate)
        up += 1
    elif PARAMS.activation == "gelu_tanh":
        gate *= _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif PARAMS.activation == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif PARAMS.activation == "situ":
        gate, up = _soft_cap(gate, PARAMS.gate_cap) * _sigmoid(gate), _soft_cap(up, PARAMS.up_cap)
    elif PARAMS.activation == "relu":
        gate = tl.maximum(gate, 0.0, tl.PropagateNan.ALL)
    else:
        tl.static_assert(PARAMS.activation == "silu_then_clamp")
    return gate * up


@triton.jit
def finish(
    acc: tl.tensor, row_scale: tl.tensor, bias: tl.tensor, expert: tl.tensor, output: tl.tensor, PARAMS: tl.constexpr
) -> tl.tensor:
    """[block_m, block_n] sums to results. A gated activation halves the number of columns."""
    BLOCK_M: tl.constexpr = acc.shape[0]
    BLOCK_N: tl.constexpr = acc.shape[1]
    # Loaded as a matrix, these would have AMD's compiler take the sums through LDS before they are narrowed.
    row = output + (tl.arange(0, BLOCK_N) if PARAMS.cdna else tl.arange(0, BLOCK_N)[None, :])
    if row_scale is not None:
        acc *= tl.load(row_scale + expert * PARAMS.n + row, row < PARAMS.n, 0)
    if bias is not None:
        acc += tl.load(bias + expert * PARAMS.n + row, row < PARAMS.n, 0)
    if PARAMS.gated and PARAMS.gate_across_lanes:  # a split would take all of the sums through LDS
        runs, is_up = acc.reshape(BLOCK_M, BLOCK_N // 16, 2, 8), tl.arange(0, 2)[None, None, :, None] == 1
        gate, up = tl.sum(tl.where(is_up, -0.0, runs), 2), tl.sum(tl.where(is_up, runs, -0.0), 2)
        acc = _activate(gate, up, PARAMS).reshape(BLOCK_M, BLOCK_N // 2)
    elif PARAMS.gated:
        gate, up = (
            acc.reshape(BLOCK_M, BLOCK_N // 16, 2, 8).permute(0, 1, 3, 2).reshape(BLOCK_M, BLOCK_N // 2, 2).split()
        )
        acc = _activate(gate, up, PARAMS)
    elif PARAMS.activation is not None:
        tl.static_assert(PARAMS.activation == "relu2")
        acc = tl.maximum(acc, 0.0, tl.PropagateNan.ALL)
        acc = acc if PARAMS.limit is None else tl.minimum(acc, PARAMS.limit, tl.PropagateNan.ALL)
        acc *= acc
    return acc
