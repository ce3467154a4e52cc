"""Downloads the public data sets that the benchmarks train on, about 215 MB, into a folder.

| Data | Credit | Terms |
| MNIST | LeCun, Cortes and Burges | CC BY-SA 3.0, as commonly stated |
| Fashion-MNIST | Xiao, Rasul and Vollgraf, Zalando Research | MIT |
| CIFAR-10 | Krizhevsky, Nair and Hinton | None stated; cite Krizhevsky 2009 |
| Tiny Shakespeare | As collected in karpathy/char-rnn | MIT repository |
| Banking77 | Casanueva, Temčinas, Gerz, Henderson and Vulić, PolyAI | CC BY 4.0 |

Only 15,000 and 2,000 images of CIFAR-10 are kept. The published figures are from as many images of
a copy that had been stored as JPEG, so the original is always reported to differ.
"""

import argparse
import gzip
import hashlib
import io
import tarfile
from pathlib import Path
from urllib.request import urlopen

import numpy as np

GITHUB = "https://raw.githubusercontent.com"
BANKING = f"{GITHUB}/PolyAI-LDN/task-specific-datasets/master/banking_data"
# Each file's address, and the start of the SHA-256 of what the published figures were measured on.
SOURCES = {
    "mnist.npz": ("https://ossci-datasets.s3.amazonaws.com/mnist", "06b0d1f124c4e5fa"),
    "fashion_mnist.npz": (
        f"{GITHUB}/zalandoresearch/fashion-mnist/master/data/fashion",
        "ca3ab2a37f845e1b",
    ),
    "cifar10_part.npz": (
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "726bab746693c176",
    ),
    "tinyshakespeare.txt": (
        f"{GITHUB}/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042",
    ),
    "banking77_train.csv": (f"{BANKING}/train.csv", "b06e26ac67551395"),
    "banking77_test.csv": (f"{BANKING}/test.csv", "d12d6e3bc4c31039"),
}
IDX_FILES = {
    "train_x": "train-images-idx3-ubyte.gz",
    "train_y": "train-labels-idx1-ubyte.gz",
    "test_x": "t10k-images-idx3-ubyte.gz",
    "test_y": "t10k-labels-idx1-ubyte.gz",
}
# Each part's files in the archive, and the number of images that are kept.
CIFAR_PARTS = {
    "train": (["data_batch_1.bin", "data_batch_2.bin"], 15_000),
    "test": (["test_batch.bin"], 2_000),
}


def download(address):
    with urlopen(address, timeout=60) as response:
        return response.read()


def parse_idx(data):
    """MNIST's format: two zeros, 8 for bytes, the number of axes, their sizes, and the values."""
    if data[:3] != b"\0\0\x08":
        raise ValueError("it is not an IDX file of bytes")
    sizes = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + sizes.nbytes).reshape(sizes)


def parse_cifar(data):
    """Reads the archive. Each record in its files is a label and an image of (3, 32, 32) bytes."""
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        files = {Path(m.name).name: archive.extractfile(m).read() for m in archive if m.isfile()}
    arrays = {}
    for part, (names, count) in CIFAR_PARTS.items():
        content = b"".join(files[name] for name in names)
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)[:count]
        arrays[f"{part}_x"] = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        arrays[f"{part}_y"] = records[:, 0]
    return arrays


def fetch(name, address):
    """The file's bytes, and the digest of its content."""
    if not name.endswith(".npz"):
        data = download(address)
        return data, hashlib.sha256(data).hexdigest()
    if name.startswith("cifar"):
        arrays = parse_cifar(download(address))
    else:
        arrays = {
            key: parse_idx(gzip.decompress(download(f"{address}/{file}")))
            for key, file in IDX_FILES.items()
        }
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    content = b"".join(array.tobytes() for array in arrays.values())
    return buffer.getvalue(), hashlib.sha256(content).hexdigest()


def fetch_all(folder, sources):
    folder.mkdir(parents=True, exist_ok=True)
    for name, (address, expected) in sources.items():
        if (folder / name).exists():
            continue
        try:
            data, digest = fetch(name, address)
        except (OSError, EOFError, KeyError, ValueError, tarfile.TarError) as error:
            raise SystemExit(f"Could not fetch {name} from {address}: {error}") from error
        (folder / name).write_bytes(data)
        same = digest.startswith(expected)
        print(name if same else f"{name} differs from the copy behind the published figures")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="files that are already there are kept")
    fetch_all(parser.parse_args().folder, SOURCES)
