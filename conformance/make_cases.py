"""Builds the models in recipes/ and records them into cases/. Run it with a Python that has CNTK 2.7.

A case that exists is left alone; delete its folder to record it again.
"""

import sys
from pathlib import Path

from recipes import convolution, elementwise, files, linear, losses, netopt, recurrence, sequences, shapes  # noqa: F401
from recipes.kit import RECIPES, Kit, in_own_process

CASES = Path(__file__).parent / "cases"


def make(name):
    build, variant, options = RECIPES[name]
    kit = Kit(name)
    kit.record(build(kit, **variant), str(CASES / name), **options)


if __name__ == "__main__":
    failed = [name for name in RECIPES if not (CASES / name).exists() and not in_own_process(make, name)]
    sys.exit("failed: " + ", ".join(failed) if failed else 0)
