"""safetensors files. docs/storage.md gives the format."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._tensor.pickling import check_version, describe, form_in
from .._tensor.validate import native, optional_module

_KEY = "torch_jagged"


def _part_names(name: str, version: int, count: int) -> list[str]:
    """Those of the values, and of the offsets of `count` ragged dims."""
    others = ["minor_offsets"] if version == 1 else [f"offsets_{i}" for i in range(1, count)]
    return [f"{name}.{part}" for part in ("values", "offsets", *others)[: count + 1]]


def save_safetensors(
    tensors: Mapping[str, Tensor],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes jagged and dense tensors to one safetensors file.

    Args:
        tensors: The tensors, by name. A jagged "x" is stored without its holes, as "x.values" and
            "x.offsets", with more offsets for further ragged dims. Those names must be free.
        path: The file to write.
        metadata: Strings for the file's header. The key "torch_jagged" is reserved.
    """
    op = "save_safetensors"
    library = optional_module(op, "safetensors.torch", "safetensors")
    if _KEY in (metadata or {}):
        raise ValueError(f"{op}: the metadata key {_KEY!r} is reserved")
    flat: dict[str, Tensor] = {}
    jagged: dict[str, dict[str, Any]] = {}
    storages, latest = set(), 1
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: expected tensors, but {name!r} is {type(tensor).__name__}")
        parts = {name: tensor.detach()}
        if tensor.is_nested:
            x = native(op, tensor).detach().contiguous()
            version, jagged[name] = describe(x)
            names, latest = _part_names(name, version, len(_C.form_of(x)[0])), max(latest, version)
            parts = dict(zip(names, [_C.stored_values(x), *_C.structure_tensors(x)], strict=True))
            if clashes := [part for part in names if part in tensors]:
                raise ValueError(
                    f"{op}: {clashes[0]!r} is needed for a part of the jagged {name!r}"
                )
        for key, part in parts.items():
            # The library refuses tensors that share memory.
            part = part.resolve_conj().resolve_neg()  # It writes the memory as it is.
            address = part.untyped_storage().data_ptr()
            flat[key] = (part.clone() if address in storages else part).contiguous()
            storages.add(address)
    header = json.dumps({"format": latest, "jagged": jagged})
    library.save_file(flat, os.fspath(path), {**(metadata or {}), _KEY: header})


def _read_header(op: str, text: str | None) -> dict[str, tuple[int, "_C.Form"]]:
    if text is None:
        return {}
    try:
        header: Any = json.loads(text)
        check_version(op, header["format"])
        jagged = {}
        for name, entry in header["jagged"].items():
            version = header["format"] if "dims" in entry else 1
            jagged[name] = version, form_in(version, entry)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RuntimeError(f"{op}: the {_KEY!r} metadata is damaged: {text[:200]}") from error
    return jagged


def load_safetensors(
    path: str | os.PathLike[str], device: torch.device | str = "cpu"
) -> dict[str, Tensor]:
    """Reads and validates what `save_safetensors` wrote, or any plain safetensors file.

    Args:
        path: The file to read.
        device: Where to put the tensors.

    Returns:
        The tensors, by name.
    """
    op = "load_safetensors"
    library = optional_module(op, "safetensors", "safetensors")
    try:
        with library.safe_open(os.fspath(path), "pt") as file:
            jagged = _read_header(op, (file.metadata() or {}).get(_KEY))
            flat = {key: file.get_tensor(key) for key in list(file.keys())}
    except library.SafetensorError as error:
        raise RuntimeError(f"{op}: {path} is not a whole safetensors file: {error}") from error
    loaded = {}
    for name, (version, form) in jagged.items():
        names = _part_names(name, version, len(form[0]))
        if missing := [part for part in names if part not in flat]:
            raise RuntimeError(
                f"{op}: the jagged {name!r} needs {missing[0]!r}, which the file lacks"
            )
        values, *vectors = (flat.pop(part) for part in names)
        try:
            loaded[name] = _C.rebuild(values, vectors, form)
        except RuntimeError as error:
            raise RuntimeError(f"{op}: {name!r} is damaged: {error}") from None
    return {name: tensor.to(device) for name, tensor in sorted((flat | loaded).items())}
