import argparse
from pathlib import Path

import bench.quantize
from baton.errors import SetupError
from bench.quantize import FORMATS, quantize


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.quantize", description=bench.quantize.__doc__)
    parser.add_argument("source", type=Path, help="the folder of an unquantized model")
    parser.add_argument("target", type=Path, help="a new or empty folder")
    parser.add_argument("--format", choices=FORMATS, required=True)
    parser.add_argument("--oracle", type=Path, help="also write the rounded weights, in float32")
    arguments = parser.parse_args()
    try:
        quantize(arguments.source, arguments.target, arguments.format, arguments.oracle)
    except SetupError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
