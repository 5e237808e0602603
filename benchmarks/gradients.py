"""A gradient for each sample, beside the loop and vmap on a padded batch."""

from collections.abc import Iterator

import torch
from harness import OURS, Row, plain
from ops import log_normal
from torch import Tensor, func, nn

import torch_jagged


def rows(device: torch.device) -> Iterator[Row]:
    layer = nn.TransformerEncoderLayer(64, 2, 128, 0.0, batch_first=True, device=device)
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    parts = [torch.randn(n, 64, device=device) for n in log_normal(128, 14, 1.0, 200).tolist()]
    x = torch_jagged.collate(parts)
    padded, mask = torch_jagged.to_padded(x)

    def loss(own: dict[str, Tensor], rows: Tensor, real: Tensor | None = None) -> Tensor:
        options = {} if real is None else {"src_key_padding_mask": ~real[None]}
        y: Tensor = func.functional_call(layer, own, rows[None], options)[0].sin()
        return (y if real is None else y * real[:, None]).sum()

    gradient, shown = func.grad(loss), "linear1.weight"
    contenders = {
        "loop": plain(lambda: torch.stack([gradient(weights, part)[shown] for part in parts])),
        "padded": plain(lambda: func.vmap(gradient, (None, 0, 0))(weights, padded, mask)[shown]),
        OURS: plain(lambda: func.vmap(gradient, (None, 0))(weights, x)[shown]),
    }
    yield Row("per-sample gradients, encoder layer", contenders)
