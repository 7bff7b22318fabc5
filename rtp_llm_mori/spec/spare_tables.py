"""What the choice among an expert's replicas reads on the device."""

from typing import NamedTuple

from torch import Tensor

# A token's place in the unit interval is its row times the golden ratio, which spreads any run of rows evenly.
GOLDEN, PLACES = 40503, 2**16


class SpareTables(NamedTuple):
    """All are int32, and keep their shapes and addresses when experts move. Spares are in order of expert."""

    home_experts: Tensor  # [ranks, most slots of a rank]: the expert whose home a slot is, or -1
    first_spare: Tensor  # [slots], for the expert whose home a slot is
    spare_count: Tensor  # [slots], likewise; 0 at a spare
    slot: Tensor  # [spares]
    expert: Tensor  # [spares]
    siblings: Tensor  # [spares]: how many spares its expert has
    damping: Tensor  # [spares]
    flow: Tensor  # [spares, ranks]
