"""Runs a Python program, and its child processes, with a simulated GPU serving their CPU tensors."""

import argparse
import os
import sys

from .build import BuildError, build
from .settings import Settings, add_chip_options


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m simulator",
        usage="%(prog)s [--chip 90] [--processors N] [--seed N] (SCRIPT | -m MODULE) [ARGS ...]",
        description=__doc__,
    )
    add_chip_options(parser)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="reorders blocks and warps (default: 0)")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    options = parser.parse_args()
    if not options.module and not options.script:
        parser.error("expected a script, or -m and a module")
    program = ["-m", *options.module, *options.script] if options.module else options.script
    try:
        build()
    except BuildError as error:
        parser.exit(2, f"error: {error}\n")
    settings = Settings(options.chip, options.processors, options.seed % 2**32)
    os.execve(sys.executable, [sys.executable, *program], os.environ | settings.environment())


if __name__ == "__main__":
    main()
