"""The package's commands: python -m rondo convert CHECKPOINT."""

import argparse
import importlib.util
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rondo")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "convert",
        help="write a PyTorch checkpoint's weights as safetensors",
        description="Writes the weights of a PyTorch or Lightning checkpoint as a safetensors "
        "file. It runs none of the checkpoint's code.",
    )
    command.add_argument("checkpoint", type=Path, help="a file from torch.save")
    command.add_argument(
        "-o", "--output", type=Path, help="by default NAME.safetensors, beside the checkpoint"
    )
    command.add_argument("--key", help="which state_dict to take, where the file holds several")
    arguments = parser.parse_args()
    if importlib.util.find_spec("torch") is None:
        parser.exit(1, "error: converting needs PyTorch; install it with pip install torch\n")
    from rondo.torch._converting import convert

    try:
        print(convert(arguments.checkpoint, arguments.output, arguments.key))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
