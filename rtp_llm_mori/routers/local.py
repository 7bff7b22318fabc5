"""The router for a rank that runs only its own tokens."""

from torch import Tensor

from rtp_llm_mori.routers.base import Handle, Router
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows


class LocalRouter(Router):
    """Moves nothing: the executor reads the caller's tokens and writes the caller's output."""

    name = "local"
    checks_tags = True  # no row comes from elsewhere

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        ranks = case.senders
        return f"It serves one rank, and there are {ranks}." if ranks > 1 else None

    def dispatch(self, tokens: Rows, size: int, out: Tensor) -> Handle:
        return Handle(tokens, out, out)

    def combine(self, handle: Handle) -> None:
        """The results are in place already."""
