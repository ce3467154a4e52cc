"""The form in which scores are asked for."""

from dataclasses import dataclass

from ekfac.options import integer


@dataclass(frozen=True)
class Request:
    """Its fields are arguments of `influence`."""

    by: str | None = None
    pool: str | None = None
    normalize: bool = False
    top_k: int | None = None
    query_chunk: int | None = None
    progress: bool = False
    largest: bool = True

    def __post_init__(self) -> None:
        if self.by not in (None, "layer", "token"):
            raise ValueError(f"by must be 'layer', 'token' or None, not {self.by!r}")
        if self.pool not in (None, "mean"):
            raise ValueError(f"pool must be 'mean' or None, not {self.pool!r}")
        for name in "normalize", "largest":
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        for name in "top_k", "query_chunk":
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, integer(name, value))
