"""Runs a benchmark twice: with the library of an earlier commit, and with that of the work tree."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("program", help="for example side_by_side")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="the program's own")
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
            command = [sys.executable, "-m", f"benchmarks.programs.{arguments.program}"]
            subprocess.run([*command, *arguments.options], env=environment, check=True)


if __name__ == "__main__":
    main()
