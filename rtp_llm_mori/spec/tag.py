"""What travels with a round's rows, so that ranks which are out of step find out."""

from typing import NamedTuple

import torch
from torch import Tensor

from rtp_llm_mori.spec.id_map import IdMap
from rtp_llm_mori.spec.rows import Rows

TAG_WORDS = 4  # int32, `Tag`'s first fields
REFUSED = -1  # as `Tag.held`: this rank refused its input, which is an error of its own


class Tag(NamedTuple):
    """All that ranks must share for one to run another's rows. A graph freezes the ints, and rereads the tensor."""

    layer: int
    tokens_per_rank: int  # the plan's, from which its rounds and their sizes follow
    placement_version: Tensor  # [1] int32 on the device, at a fixed address
    held: int = 0  # how many tokens the members of a tensor-parallel group all hold; for its gather alone
    id_map: IdMap | None = None  # it stays here: the ids are still the model's, for a router that `maps_ids`

    def words(self) -> Tensor:
        """On the CPU. A GPU's kernels take the fields as arguments."""
        return torch.tensor([*self[:2], self.placement_version.numpy()[0], self.held], dtype=torch.int32)


class TaggedRows(Rows):
    """What the layer gives to `dispatch`. The tag is no field, so these unpack like any other `Rows`."""

    tag: Tag

    @classmethod
    def of(cls, rows: Rows, tag: Tag) -> "TaggedRows":
        tagged = cls(*rows)
        tagged.tag = tag
        return tagged
