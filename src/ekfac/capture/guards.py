"""A hint for a step that runs out of memory."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ekfac.layers.block import Block
from ekfac.linalg.decomposer import is_out_of_memory


@contextmanager
def oom_hint(blocks: Iterable[Block]) -> Iterator[None]:
    """Adds the likely cause, and its cure, to an error for lack of memory."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        factors = [
            (math.prod(factor), factor[-1], block.name)
            for block in blocks
            if is_out_of_memory(error) and not block.skip_reason and block.shape is not None
            for factor in (block.shape.input_factor, block.shape.output_factor)
        ]
        if factors:
            _, width, name = max(factors)
            error.add_note(
                f"The largest Kronecker factor is {width:,} wide, in layer {name!r}. Pass a "
                "max_factor_dim below that to keep only its diagonal, or name the layer in skip="
            )
        raise
