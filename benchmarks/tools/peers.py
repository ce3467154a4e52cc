"""Loads the libraries that ours is measured against. `make peers` installs them."""

import importlib
import importlib.util
import sys
import types


def require(name):
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise SystemExit(f"This benchmark needs {name}: run `make peers`.")
    return spec


def load_without_parents(name, *parents):
    """Imports a submodule without running its parents, which need torchvision."""
    folder = require(parents[0]).submodule_search_locations[0] if name not in sys.modules else None
    for parent in parents if folder else ():
        sys.modules[parent] = package = types.ModuleType(parent)
        package.__path__ = ["/".join([folder, *parent.split(".")[1:]])]
    return importlib.import_module(name)


def trojanzoo():
    return load_without_parents("trojanzoo.utils.fim", "trojanzoo", "trojanzoo.utils")


def laplace():
    require("laplace")
    from laplace import Laplace

    return Laplace
