"""Peak memory in tensors, which unlike the process's size does not depend on the allocator."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def peak_megabytes(work, device):
    """The most that is allocated at once while `work` runs, over what there was before."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        work()
        return (torch.accelerator.max_memory_allocated(device) - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 1e6
