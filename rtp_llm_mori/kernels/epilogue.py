"""What happens to a tile's sums before they are stored: row scales, biases and the gate."""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, JOB: tl.constexpr) -> tl.tensor:
    if JOB.limit is not None:
        gate = tl.minimum(gate, JOB.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -JOB.limit, JOB.limit, tl.PropagateNan.ALL)
    if JOB.activation == "silu":
        gate *= _sigmoid(gate)
    elif JOB.activation == "gpt_oss":
        gate *= _sigmoid(JOB.alpha * gate)
        up += 1
    elif JOB.activation == "gelu_tanh":
        gate *= _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif JOB.activation == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        tl.static_assert(JOB.activation == "relu")
        gate = tl.maximum(gate, 0.0, tl.PropagateNan.ALL)
    return gate * up


@triton.jit
def finish(
    acc: tl.tensor, row_scale: tl.tensor, bias: tl.tensor, expert: tl.tensor, output: tl.tensor, JOB: tl.constexpr
) -> tl.tensor:
    """[tokens, outputs] sums to results. The gate halves the number of columns."""
    TOKENS: tl.constexpr = acc.shape[0]
    ROWS: tl.constexpr = acc.shape[1]
    row = output + tl.arange(0, ROWS)[None, :]
    if row_scale is not None:
        acc *= tl.load(row_scale + expert * JOB.n + row, row < JOB.n, 0)
    if bias is not None:
        acc += tl.load(bias + expert * JOB.n + row, row < JOB.n, 0)
    if JOB.activation is not None:
        gate, up = acc.reshape(TOKENS, ROWS // 16, 2, 8).permute(0, 1, 3, 2).reshape(TOKENS, ROWS // 2, 2).split()
        acc = _gated(gate, up, JOB)
    return acc
