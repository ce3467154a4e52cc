"""A few hundred training examples, kept to measure their variance once the prior is known."""

from dataclasses import dataclass, replace

from ekfac.capture.examples import tensors_in
from ekfac.curvature.items import Item

_MOST_EXAMPLES, _MOST_BYTES = 512, 2**24


@dataclass(frozen=True)
class Reservoir:
    """Parts of every `stride`-th batch, on the CPU, so that sorted data is covered evenly."""

    items: tuple[Item, ...] = ()
    loads: tuple[float, ...] = ()  # each one's share of the room
    stride: int = 1
    seen: int = 0

    def with_batch(self, item: Item, examples: int) -> "Reservoir":
        if self.seen % self.stride:
            return replace(self, seen=self.seen + 1)
        size = sum(t.numel() * t.itemsize for t in tensors_in((item.args, item.kwargs)))
        load = max(examples / _MOST_EXAMPLES, size / _MOST_BYTES)
        if load > 0.5:
            count = max(int(examples / load / 2), 1)
            part = item.part([index * examples // count for index in range(count)], examples)
            item, load = (item, load) if part is None else (part, load * count / examples)
        items = *self.items, item.map(lambda tensor: tensor.detach().to("cpu", copy=True))
        loads, step = (*self.loads, load), 2 if self.items and sum(self.loads) + load > 1 else 1
        return Reservoir(items[::step], loads[::step], self.stride * step, self.seen + 1)
