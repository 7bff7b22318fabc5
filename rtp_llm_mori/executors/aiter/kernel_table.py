"""Which of AITER's kernels run each call.

AITER chooses by the rows that it is given, rounded up to a power of two: their bucket. Under expert
parallelism most slots of those rows are foreign, so we ask for the bucket of the real load. And since
some kernels silently ignore the mask, a bias or a clamp, each choice is vetted, and a faulty one gives
way to that of the next bucket. A release that cannot be steered runs its own choice, which must be sound.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from rtp_llm_mori.executors.aiter.library import load
from rtp_llm_mori.executors.aiter.problem import FP4, MOST_ROWS, Problem
from rtp_llm_mori.spec.activation import GPT_OSS_LIMIT

_FLYDSL, _CK_TILE, _ASSEMBLY = "_flydsl_stage1_wrapper", "cktile_moe_stage1", "asm_stage1"
_FAMILIES = (_FLYDSL, _CK_TILE, _ASSEMBLY, "ck_moe_stage1", "fused_moe_1stage")  # those whose launch was read


def bucket_of(rows: int) -> int:
    return (rows - 1).bit_length()


@dataclass(frozen=True, eq=False)
class Kernels:
    """One choice of AITER's. Its first stage is a `partial` of the function that launches a family of kernels."""

    problem: Problem
    metadata: Any

    def instead(self, its_own: Any) -> Any:
        """For `_metadata_transform`."""
        return self.metadata

    @property
    def fault(self) -> str | None:
        """What they would get wrong, to follow "its kernels"."""
        problem, metadata, family, name = self.problem, self.metadata, self._family, self._name
        unsorted = any(getattr(metadata, field, None) for field in ("flat", "output_aux", "full_impl"))
        if unsorted or (family == _FLYDSL and "_abf16_" in name):
            return "cannot skip an empty or foreign slot"
        if family not in _FAMILIES:
            return f"are of an unknown family, {family}"
        if "gelu" in name:
            return "were tuned for another activation"
        if problem.weight_dtype == FP4 and metadata.ksplit > 1:
            return "split K, and then do not round activations as asked"
        # CK-Tile has gpt-oss's gate built in, and is not told the limit.
        built_in = family == _CK_TILE and problem.interleaved and problem.activation.kind == "gpt_oss"
        if problem.interleaved != (built_in or "_gui" in name):
            return "read another layout of the weights"
        general = family == _FLYDSL and not self.splits_k
        if not (problem.has_plain_gate or general or (built_in and problem.activation.limit == GPT_OSS_LIMIT)):
            return "would drop swiglu_limit"
        if problem.has_bias and not ((general or built_in) and metadata.has_bias and metadata.stage2_has_bias):
            return "would drop biases"
        return None

    @property
    def splits_k(self) -> bool:
        """Such kernels clear and reduce a buffer for every row, live or not."""
        return bool(self.metadata.ksplit > 1 or "_kb" in self._name)

    @property
    def takes_quantized_rows(self) -> bool:
        """Some quantise for themselves. Assembly reads block scales transposed, as only AITER's own are."""
        transposes = self._family == _ASSEMBLY and self.problem.quant_type == "per_1x128"
        return not (transposes or self._options.get("xbf16"))

    @property
    def _family(self) -> str:
        return getattr(getattr(self.metadata.stage1, "func", None), "__name__", repr(self.metadata.stage1))

    @property
    def _options(self) -> dict[str, Any]:
        return getattr(self.metadata.stage1, "keywords", {})

    @property
    def _name(self) -> str:
        return str(self._options.get("kernelName"))  # an empty cell of its table is NaN


class KernelTable:
    """For calls of up to `rows` rows on a rank with that many experts, of which 1 in `sparsity` or more are local."""

    def __init__(self, problem: Problem, experts: int, rows: int, sparsity: int) -> None:
        self._steerable = load().steerable
        self._reach = bucket_of(sparsity) if self._steerable else 0
        self._tuned_for = cache(partial(_tuned_for, problem, experts))
        self.choices = {  # by the buckets of the rows and of the load
            (size, work): self._first_sound(size, work)
            for size in range(bucket_of(rows) + 1)
            for work in range(max(size - self._reach, 0), size + 1)
        }

    def choose(self, rows: int, tokens: int) -> Kernels:
        """For `rows` rows that hold as many local pairs as `tokens` tokens have slots."""
        size = bucket_of(rows)
        return self.choices[size, min(max(bucket_of(tokens), size - self._reach), size)]

    def _first_sound(self, size: int, work: int) -> Kernels:
        """Failing that, AITER's own choice, whose fault makes the executor decline."""
        for bucket in range(work, bucket_of(MOST_ROWS) + 1) if self._steerable else ():
            kernels = self._tuned_for(bucket)
            if not kernels.fault and (bucket >= size or not kernels.splits_k):
                return kernels
        return self._tuned_for(size)


def _tuned_for(problem: Problem, experts: int, bucket: int) -> Kernels:
    return Kernels(problem, problem.kernels(1 << bucket, experts))
