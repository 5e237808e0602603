"""The lengths at which a model's config says that it may change its ways.

They only decide when a trial is repeated, so a number that means something else does no harm.
"""

import bisect
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import PreTrainedConfig


@functools.cache
def _names_a_length(name: object) -> bool:
    return bool(re.search("position|seq|ctx|length|capacity|floor|window|chunk|block", str(name)))


def _settings(config: Any) -> Iterator[tuple[Any, Any]]:
    for name, value in (config if isinstance(config, dict) else vars(config)).items():
        if type(value) is int or type(value) is str:
            yield name, value
        elif type(value) is dict or isinstance(value, PreTrainedConfig):
            yield from _settings(value) if name not in ("id2label", "label2id") else ()


def sides_of(config: PreTrainedConfig, lengths: Iterable[int]) -> tuple[int, ...]:
    """For each length, how many of those limits it exceeds."""
    limits = sorted(
        {n for name, n in _settings(config) if type(n) is int and _names_a_length(name)}
    )
    return tuple(bisect.bisect_left(limits, length) for length in lengths)


def rescales_beyond(config: PreTrainedConfig) -> float:
    """The length from which a rotary embedding depends on the longest sequence of the batch."""
    settings = list(_settings(config))
    kinds = {value for name, value in settings if name == "rope_type"}
    names = {"dynamic": "max_position_embeddings", "longrope": "original_max_position_embeddings"}
    wanted = {names[kind] for kind in kinds & names.keys()}
    return min((n for name, n in settings if name in wanted), default=float("inf"))
