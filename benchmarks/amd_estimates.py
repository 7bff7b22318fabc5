"""What the compiled code of each default GEMM tells of its speed on an AMD card. These are estimates: nothing runs.

From the repository's root: python -m benchmarks.amd_estimates gfx942
"""

import argparse
from importlib.metadata import version

from tabulate import tabulate

from tests.amd.estimates import default_estimates
from tests.amd.running import FORMATS

HEADERS = ("format", "matrix", "tile", "warps", "registers", "LDS KB", "programs a CU", "KB in flight")
CYCLES = ("matrix cycles", "vector cycles", "LDS cycles")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arch", choices=["gfx942", "gfx950"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()
    rows = [
        (
            *(format, matrix, f"{tile.block_m} x {tile.block_n} x {tile.block_k}", tile.warps),
            *(it.registers, it.lds_bytes / 1024, it.programs, it.bytes_in_flight / 1024),
            *(it.matrix_cycles, it.vector_cycles, it.lds_cycles),
        )
        for format in args.formats
        for matrix, tile, it in default_estimates(args.arch, format)
    ]
    print(f"Estimates for {args.arch}, from Triton {version('triton')}'s code. Cycles are a CU's for one step.\n")
    print(tabulate(rows, HEADERS + CYCLES, tablefmt="github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
