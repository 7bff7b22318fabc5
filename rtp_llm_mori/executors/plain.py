"""The executor in plain torch, for the CPU and for whatever the others decline."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.formats import FORMATS_BY_NAME, Matrix
from rtp_llm_mori.spec.activation import ACTIVATION_KINDS
from rtp_llm_mori.spec.error_flags import ErrorFlag, ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.weights import ExpertWeights, field_name

_FEW_ROWS = 4


class TorchExperts(Executor):
    """Two matrix products for each expert in use. Quantised weights are expanded one matrix at a time.

    It reads the ids on the host, so on a GPU it waits for the device and cannot be captured.
    """

    name = "torch"
    formats = tuple(FORMATS_BY_NAME.values())
    activations = ACTIVATION_KINDS
    capturable = False
    writes_float32 = True

    def __init__(self, case: LayerSpec, weights: ExpertWeights, error_flags: ErrorFlags) -> None:
        super().__init__(case, weights, error_flags)
        for name, part in vars(weights).items():
            # A slice would keep all the other ranks' experts alive.
            is_slice = part is not None and part.untyped_storage().nbytes() > part.nbytes
            self.register_buffer(name, part.clone() if is_slice else part, persistent=False)
        self._owns_weights = False
        # In float16 an expert's result can overflow though its weighted sum would not.
        is_safe = case.dtype != torch.float16 and case.format.is_exact_in(case.dtype)
        self._dtype = case.dtype if is_safe else torch.float32

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        return None

    def expert_tensors(self) -> list[Tensor]:
        if not self._owns_weights:  # until now they may be the caller's, or a mapped file
            for name, part in list(self.named_buffers(remove_duplicate=False)):
                setattr(self, name, part.clone())
            self._owns_weights = True
        return list(self.buffers())

    def run(self, rows: Rows, out: Tensor, expected_pairs: int) -> None:
        live = len(out) if rows.count is None else int(rows.count)
        if live > len(out):
            self.error_flags.report(ErrorFlag.OVERFLOW)
            out.fill_(torch.nan)
            return
        # NumPy, because torch takes several times as long over arrays this small.
        ids, local = rows.ids[:live].cpu().numpy(), self.case.placement.local
        slots = np.flatnonzero((ids >= local.start) & (ids < local.stop))
        tokens, experts = slots // ids.shape[1], ids.ravel()[slots] - local.start
        by_expert = experts.argsort(kind="stable")
        sizes = {expert: size for expert, size in enumerate(np.bincount(experts).tolist()) if size}
        index = partial(torch.as_tensor, device=out.device)

        x = rows.x.index_select(0, index(tokens[by_expert])).to(self._dtype)
        hidden = self.case.activation(self._project("gate_up", x, sizes))
        pairs = self._project("down", hidden.to(self._dtype), sizes)

        # Back in slot order, so that the sum's rounding does not depend on how experts are numbered.
        pairs = pairs.index_select(0, index(by_expert.argsort())).mul_(rows.weights.take(index(slots[:, None])))
        out[:live] = pairs.new_zeros(live, out.shape[1]).index_add_(0, index(tokens), pairs)
        if (bad := (ids >= self.case.placement.expert_num).any(1)).any():
            self.error_flags.report(ErrorFlag.BAD_ID)
            out[:live][index(bad)] = torch.nan

    def _project(self, name: str, x: Tensor, sizes: dict[int, int]) -> Tensor:
        """Runs of rows, one for each expert in `sizes`, each times that expert's matrix, in float32."""
        parts, bias = [getattr(self, field_name(name, part)) for part in Matrix._fields], getattr(self, f"{name}_bias")
        format, shape = self.case.format, self.case.matrix_shapes[name]
        if not sizes:
            return x.new_empty(0, shape.projections * shape.rows, dtype=torch.float32)
        products = []
        for expert, inputs in zip(sizes, x.split_with_sizes(list(sizes.values())), strict=True):
            matrix = Matrix(*(None if part is None else part[expert] for part in parts))  # type: ignore[arg-type]
            product = _product(inputs, format.dequantize(matrix, shape.projections, self._dtype))
            products.append(product if bias is None else product.float().add_(bias[expert]))
        return torch.cat(products).float()


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrix.T. For a few float32 rows BLAS may use one thread, so then each thread gets a band of the matrix."""
    if x.dtype != torch.float32 or not x.is_cpu or x.shape[0] > _FEW_ROWS:
        return F.linear(x, matrix)
    bands = math.gcd(matrix.shape[0], torch.get_num_threads())
    return torch.bmm(matrix.view(bands, -1, matrix.shape[1]), x.T.expand(bands, -1, -1)).flatten(0, 1).T
