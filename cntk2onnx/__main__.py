"""`python -m cntk2onnx`."""

import sys

from cntk2onnx.cli import main

if __name__ == "__main__":
    sys.exit(main())
