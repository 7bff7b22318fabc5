"""The command, with every rank on the MoRI double: `python -m tests.mori.cli generate --use_mori_ep ...`."""

import sys
from argparse import ArgumentParser

from rtp_llm_mori.cli.main import main
from tests.mori import double

parser = ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--arch", default="gfx942")
parser.add_argument("--ranks_per_node", type=int)
parser.add_argument("--undersized", type=int, default=1)

# A spawned rank imports its parent's main module under the second name, and has the same arguments.
if __name__ in ("__main__", "__mp_main__"):
    options, command = parser.parse_known_args()
    double.install(**vars(options))
if __name__ == "__main__":
    sys.exit(main(command))
