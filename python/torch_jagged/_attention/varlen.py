"""`varlen_attn` on the CPU, where torch has no kernel. `original` is torch's own function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._tensor.validate import integers, offsets_of

_OP = "varlen_attn"


def _require(holds: Tensor, message: str, *facts: Tensor) -> None:
    torch.ops.jagged._check.default(holds, facts, f"{_OP}: {message}", False)


def _check_room(used: Tensor, room: Tensor, batch: int) -> None:
    if not len(used) == len(room) == batch:
        raise ValueError(
            f"{_OP}: expected keys for {batch} sequences, got {len(room)}, "
            f"and {len(used)} in seqused_k"
        )
    message = "seqused_k[{}] must be from 0 to {1}, but is {0}"
    _require((used >= 0) & (used <= room), message, used, room)


def _as_rows(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, int]:
    """Pages as (rows, heads, features), and the rows from one page to the next.

    These are views even where other data, such as the values, lies between the pages of the keys.
    """
    pages, size = key.shape[:2]
    step = key.stride(0) // max(key.stride(1), 1)
    caches = key, value
    are_rows = all(x.stride(0) == step * x.stride(1) and x.stride(3) == 1 for x in caches)
    if pages and step > size and are_rows:
        rows = (pages - 1) * step + size
        key, value = (x.as_strided((rows, *x.shape[2:]), x.stride()[1:]) for x in caches)
        return key, value, step
    return key.flatten(0, 1), value.flatten(0, 1), size


def _page_numbers(key: Tensor, batch: int, used: Tensor, table: Tensor) -> Tensor:
    if key.dim() != 4 or table.dim() != 2:
        raise ValueError(
            f"{_OP}: expected keys of shape (pages, page size, heads, features) and a "
            f"block_table of shape (batch, pages), got {tuple(key.shape)} and {tuple(table.shape)}"
        )
    _check_room(used, used.new_full((len(table),), table.size(1) * key.size(1)), batch)
    pages = integers(_OP, "block_table", table.flatten()).view(table.shape)
    is_spare = torch.arange(pages.size(1), device=pages.device) * key.size(1) >= used[:, None]
    owners = torch.arange(batch, device=pages.device)[:, None].expand_as(pages)
    _require(
        (is_spare | (pages >= 0) & (pages < len(key))).flatten(),
        f"sequence {{0}} uses page {{1}}, but there are {len(key)} pages",
        owners.flatten(),
        pages.flatten(),
    )
    return pages


def attend(
    original: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,  # It only tunes the GPU's kernel.
) -> Any:
    if len(window_size) != 2:
        raise ValueError(f"{_OP}: window_size must be (left, right), got {window_size}")
    if not enable_gqa and query.shape[-2:-1] != key.shape[-2:-1]:
        raise ValueError(
            f"{_OP}: query and key need as many heads unless enable_gqa is True, "
            f"got shapes {tuple(query.shape)} and {tuple(key.shape)}"
        )
    if (cu_seq_k if block_table is None else seqused_k) is None:
        raise ValueError(f"{_OP}: expected cu_seq_k, or block_table with seqused_k, got None")
    options: dict[str, Any] = {"align_end": True, "max_seqlen": max(max_q, max_k)}
    if seqused_k is not None:
        if key.shape[:-1] != value.shape[:-1]:
            raise ValueError(
                f"{_OP}: key and value may differ only in their features, "
                f"got shapes {tuple(key.shape)} and {tuple(value.shape)}"
            )
        used, batch = integers(_OP, "seqused_k", seqused_k), len(cu_seq_q) - 1
        if block_table is None:
            assert cu_seq_k is not None
            edges = integers(_OP, "cu_seq_k", cu_seq_k)
            _check_room(used, edges.diff(), batch)
            options["key_starts"] = edges[:-1]
        else:
            pages = _page_numbers(key, batch, used, block_table)
            options["page_size"] = key.size(1)
            key, value, step = _as_rows(key, value)
            options["key_starts"] = pages * step
        cu_seq_k = offsets_of(used)
    left, right = (None if side < 0 else side for side in window_size)
    operands = query, key, value, cu_seq_q, cu_seq_k
    options |= {"scale": scale, "window_left": left, "window_right": right}
    if return_aux is None or not return_aux.lse:
        return torch.ops.jagged.attention(*operands, **options)
    output, logsumexp = torch.ops.jagged.attention_with_logsumexp(*operands, **options)
    return output, logsumexp.T.contiguous()


def attend_into(original: object, out: Tensor, *operands: Any, **options: Any) -> Any:
    results = attend(original, *operands, **options)
    output = results if isinstance(results, Tensor) else results[0]
    if (out.shape, out.dtype) != (output.shape, output.dtype):
        raise ValueError(
            f"varlen_attn_out: out must be {output.dtype} of shape {tuple(output.shape)}, "
            f"got {out.dtype} of shape {tuple(out.shape)}"
        )
    out.copy_(output)
    return out if output is results else (out, results[1])
