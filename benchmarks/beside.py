"""Runs a benchmark twice: with the library of an earlier commit, and with that of the work tree."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a benchmark and its arguments")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "src.zip")
        subprocess.run(
            ["git", "archive", "-o", archive, arguments.commit, "src"], cwd=ROOT, check=True
        )
        shutil.unpack_archive(archive, folder)
        for title, root in ((arguments.commit, Path(folder)), ("Work tree", ROOT)):
            print(f"\n## {title}\n", flush=True)
            environment = os.environ | {"PYTHONPATH": str(root / "src")}
            subprocess.run([sys.executable, *arguments.command], env=environment, check=True)


if __name__ == "__main__":
    main()
