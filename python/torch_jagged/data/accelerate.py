"""Finds out whether accelerate is sharing a batch sampler's batches among the ranks.

`Accelerator.prepare` wraps the sampler in a `BatchSamplerShard`, which reads every batch and keeps
one in `num_processes`. It never tells the sampler, and has no hook for one that knows its own rank.
Nor does a running accelerate prove that this loader was prepared. So we look at who is calling.
"""

import inspect
import sys


def sharded_among(op: str, sampler: object) -> int | None:
    """The number of ranks, if the call in progress comes from accelerate's wrapper of `sampler`."""
    loaders = sys.modules.get("accelerate.data_loader")
    frame = inspect.currentframe()
    while loaders and frame and (frame := frame.f_back):
        caller = frame.f_locals.get("self") if frame.f_globals is vars(loaders) else None
        if caller is None or getattr(caller, "batch_sampler", None) is not sampler:
            continue
        if isinstance(caller, loaders.BatchSamplerShard):
            return int(caller.num_processes)
        if isinstance(caller, loaders.DataLoaderDispatcher) and caller.state.num_processes > 1:
            raise ValueError(
                f"{op}: expected accelerate's dispatch_batches to be False, got True, "
                "which needs batches of one size"
            )
    return None
