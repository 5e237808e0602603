"""Passes that find the steps between two products, and give each one kernel."""

from typing import Any

import torch
from torch import Tensor, fx

from ..graphs import Memory, arguments_of, calls, emit, nodes_of, replace, shape_of, value_of

_aten, _ops = torch.ops.aten, torch.ops.jagged


def _are_floats(*nodes: Any) -> bool:
    values = map(value_of, nodes)
    return all(isinstance(x, Tensor) and x.dtype == torch.float32 and x.dim() > 0 for x in values)


def _operands(node: Any, name: str) -> list[tuple[Any, Any]]:
    """Those of a sum or a product, in both orders."""
    is_plain = calls(node, name) and arguments_of(node).get("alpha", 1) == 1
    return [node.args[:2], node.args[1::-1]] if is_plain else []


def _is_last(dim: Any, x: fx.Node) -> bool:
    return dim in (-1, value_of(x).dim() - 1)


def _epsilon_in(scale: Any, x: Any) -> float | None:
    """If `scale` is rsqrt(mean(x ** 2) + eps)."""
    for mean, eps in _operands(scale.args[0], "add") if calls(scale, "rsqrt") else []:
        given = arguments_of(mean) if calls(mean, "mean") and isinstance(eps, float) else {}
        dims, square = given.get("dim") or [], given.get("self")
        is_square = (calls(square, "pow") and square.args == (x, 2)) or (  # type: ignore[union-attr]
            calls(square, "mul", "square") and all(factor is x for factor in square.args)  # type: ignore[union-attr]
        )
        if is_square and len(dims) == 1 and _is_last(dims[0], x) and given["keepdim"]:
            return float(eps) if _are_floats(x, mean) else None
    return None


def _fuse_written_norm(node: fx.Node, memory: Memory) -> None:
    for x, scale in _operands(node, "mul"):
        eps = _epsilon_in(scale, x)
        if eps is None or not memory.is_steady_from([x], node):
            continue
        last, weight, user = node, None, min(node.users, default=node)
        is_alone = len(node.users) == 1 and memory.is_steady(user)
        for normed, factor in _operands(user, "mul") if is_alone else []:
            if normed is node and _are_floats(factor) and shape_of(factor) == shape_of(x)[-1:]:
                last, weight = user, factor
        return replace(last, emit(last, _ops._row_norm.default, x, weight, None, eps, False))


def fuse_norms(graph: fx.Graph) -> None:
    """Layer norm and RMS norm over the last dim, as one op or written out."""
    memory = Memory(graph)
    for node in nodes_of(graph, "layer_norm", "rms_norm"):
        given = arguments_of(node)
        parts = given["input"], given["weight"], given.get("bias")
        if len(given["normalized_shape"]) == 1 and _are_floats(*filter(None, parts)):
            eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
            replace(node, emit(node, _ops._row_norm.default, *parts, eps, "bias" in given))
    for node in nodes_of(graph, "mul"):
        _fuse_written_norm(node, memory)


def _is_half(node: Any, x: fx.Node, half: int) -> bool:
    if not calls(node, "slice") or node.args[0] is not x:
        return False
    given, width = arguments_of(node), shape_of(x)[-1]
    is_placed = shape_of(node)[-1] * 2 == width and (given["start"] or 0) * 2 == half * width
    return _is_last(given["dim"], x) and given["step"] == 1 and bool(is_placed)


def _is_turned(node: Any, x: Any) -> bool:
    """Whether it is (-b, a), for the halves (a, b) of `x`."""
    if not calls(node, "cat") or not _are_floats(x) or not _is_last(arguments_of(node)["dim"], x):
        return False
    parts = node.args[0]
    return (
        len(parts) == 2
        and calls(parts[0], "neg")
        and _is_half(parts[0].args[0], x, 1)
        and _is_half(parts[1], x, 0)
    )


def _rotation_in(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    for straight, crossed in _operands(node, "add"):
        for x, cos in _operands(straight, "mul"):
            for turned, sin in _operands(crossed, "mul"):
                if _is_turned(turned, x) and _are_floats(cos, sin):
                    return x, cos, sin
    return None


def fuse_rotations(graph: fx.Graph) -> None:
    """The rotary embedding: x * cos + (-b, a) * sin."""
    memory = Memory(graph)
    for node in nodes_of(graph, "add"):
        if parts := _rotation_in(node):
            shape, is_steady = shape_of(node), memory.is_steady_from(parts, node)
            is_whole = shape_of(parts[0]) == shape and all(
                shape_of(x)[-1] == shape[-1] for x in parts
            )
            fits = sum(n != 1 for n in shape) <= 4 and value_of(parts[0]).stride(-1) == 1
            if is_steady and is_whole and fits:
                replace(node, emit(node, _ops._rotary.default, *parts))


def _emit_attention(node: fx.Node, given: dict[str, Any]) -> fx.Node:
    rows, offsets = list[fx.Node](), list[fx.Node]()
    for x in (given["query"], given["key"], given["value"]):
        batch, _, length, _ = value_of(x).shape
        tokens = emit(node, _aten.transpose.int, x, 1, 2)
        rows.append(emit(node, _aten.flatten.using_ints, tokens, 0, 1))
        if len(offsets) < 2:
            steps = emit(node, _aten.arange.default, batch + 1, device=torch.device("cpu"))
            offsets.append(emit(node, _aten.mul.Scalar, steps, length))
    options = {"causal": given["is_causal"], "scale": given["scale"]}
    mixed = emit(node, _ops.attention.default, *rows, *offsets, **options)
    batch, heads, length, width = value_of(node).shape
    tokens = emit(node, _aten.view.default, mixed, [batch, length, heads, width])
    return emit(node, _aten.transpose.int, tokens, 1, 2)


def use_own_attention(graph: fx.Graph) -> None:
    """A dense batch gets the kernel of a jagged one, so that a sequence gets one result in both."""
    for node in nodes_of(graph, "scaled_dot_product_attention"):
        given = arguments_of(node)
        parts = given["query"], given["key"], given["value"]
        query, key, value = map(shape_of, parts)
        if given["attn_mask"] is None and _are_floats(*parts) and len(query) == len(key) == 4:
            has_heads = query[1] == key[1] or given["enable_gqa"]
            if has_heads and query[0] == key[0] and key[:3] == value[:3]:
                replace(node, _emit_attention(node, given))
