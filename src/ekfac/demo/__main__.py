"""Trains a small convolutional net on 5,000 MNIST digits: SGD, AdamW, EKFAC and AutoKFAC."""

import argparse
import importlib.util
from pathlib import Path

import torch

_EXTRA = ("matplotlib", "mlxtend", "tqdm")


def main(argv: list[str] | None = None) -> None:
    """Checks the arguments and the extra packages, and runs the race."""
    parser = argparse.ArgumentParser(prog="python -m ekfac.demo", description=__doc__)
    parser.add_argument("--device", default="cpu", help="for example cuda (default: cpu)")
    parser.add_argument("--seed", default=0, type=int, help="default: 0")
    parser.add_argument("--steps", default=200, type=int, help="for each optimiser (default: 200)")
    parser.add_argument("--out", default="demo.png", type=Path, help="the plot (default: demo.png)")
    arguments = parser.parse_args(argv)
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise SystemExit(
            f"The demo needs ekfac's [demo] extra. Run: pip install {' '.join(missing)}"
        )
    try:
        device = torch.device(arguments.device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        parser.error(f"--device {arguments.device} is not available here: try cpu")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if not arguments.out.parent.is_dir() or arguments.out.suffix not in (".png", ".pdf", ".svg"):
        parser.error("--out must be a .png, .pdf or .svg file in a folder that exists")

    from ekfac.demo import race

    digits = race.load_digits(device)
    curves = {
        name: race.train(name, digits, arguments.steps, arguments.seed) for name in race.CONTESTANTS
    }
    print(race.describe(curves))
    race.plot(curves, arguments.out)
    print(f"Saved {arguments.out}")


if __name__ == "__main__":
    main()
