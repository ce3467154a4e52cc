"""Writes docs/api.md from the signatures and docstrings, so that it can be read in a clone."""

import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

import ekfac

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

The names on this page are the public API, and later releases keep them. Anything else, whether or
not its name starts with an underscore, may change. `ekfac.__version__` is the version. Users do not
build a `Summary`, a `Batch` or a `Decomposer`: the library hands them out. `make api` writes this
page from the source.
"""
PATHS = [
    *(f"ekfac:{name}" for name in ("KFAC", "EKFAC", "BaseKFAC")),
    *(f"ekfac.optim:{name}" for name in ekfac.optim.__all__),
    *(
        f"ekfac:{name}"
        for name in ("fit", "Curvature", "influence", "self_influence", "Index", "Laplace")
    ),
    *(
        f"ekfac:{name}"
        for name in ("BaseState", "KFACState", "EKFACState", "Layer", "register_layer")
    ),
    "ekfac.summary:Summary",
    "ekfac.statistics.batch:Batch",
    "ekfac.linalg:Decomposer",
    "ekfac.integrations.lightning:AutoKFACCallback",
    "ekfac.integrations.lightning:PreconditionerCallback",
    "ekfac.integrations.transformers:use_autokfac",
    "ekfac.integrations.transformers:PreconditionerCallback",
]
HANDED_OUT = ("Curvature", "Summary", "Batch", "Decomposer")
INTERNAL = ("output_factors", "state_key")


def call(name, function):
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(p[0] == "*" for p in parts):
            parts.append("*")
        text = str(parameter.replace(annotation=parameter.empty))
        parts += [re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", text)] * (parameter.name != "self")
    return f"{name}({', '.join(parts)})"


def prose(docstring):
    """Google's sections, as Markdown."""
    first, *sections = re.split(
        r"^([A-Z][a-z]+(?: Args)?):\n", inspect.cleandoc(docstring), flags=re.M
    )
    parts = [first.strip()]
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{body.strip()}\n```")
        else:
            items = re.sub(r"^([\w*]+)(?: \(.*?\))?: ", r"- `\1`: ", body.strip(), flags=re.M)
            parts.append(f"**{title}**\n\n{items.replace(chr(10) + '    ', chr(10) + '  ')}")
    return "\n\n".join(parts)


def members(kind):
    for name, member in vars(kind).items():
        is_property = isinstance(member, property | cached_property)
        is_public = not name.startswith("_") and name not in INTERNAL
        if is_public and (is_property or inspect.isroutine(member)) and member.__doc__:
            title = name if is_property else call(name, getattr(kind, name))
            yield f"### `{kind.__name__}.{title}`\n\n{prose(member.__doc__)}"


def page():
    parts = [INTRODUCTION.strip()]
    for path in PATHS:
        item, name = resolve_name(path), path.partition(":")[2]
        parts.append(f"## {path.replace(':', '.')}")
        if name not in HANDED_OUT:
            lines = textwrap.fill(call(name, item), 100, subsequent_indent="    ")
            parts.append(f"```text\n{lines}\n```")
        parts += [prose(item.__doc__), *(members(item) if isinstance(item, type) else ())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
