"""An optimiser on whole lists of tensors: clipping, grafted Adam steps, a moving average."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_jagged import pack, unpack


def norms(x: Tensor) -> Tensor:
    """One for each tensor, shaped to broadcast."""
    result: Tensor = x.norm(dim=1, keepdim=True)
    return result.clamp_min(1e-12)


class Optimiser:
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.weights = pack(parameter.detach() for parameter in parameters)
        self.grads, self.moment, self.power = (torch.zeros_like(self.weights) for _ in range(3))
        self.average = self.weights.clone()
        # The model now works on views of the packed tensors, so no step has to pack again.
        views = zip(unpack(self.weights, parameters), unpack(self.grads, parameters), strict=True)
        for parameter, (weight, grad) in zip(parameters, views, strict=True):
            parameter.data, parameter.grad = weight, grad

    def step(self, rate: float) -> None:
        self.grads *= (1 / norms(self.grads)).clamp(max=1)
        self.moment.lerp_(self.grads, 0.1)
        self.power.mul_(0.99).addcmul_(self.grads, self.grads, value=0.01)
        # Each tensor moves in Adam's direction, as far as momentum alone would take it.
        direction = self.moment / (self.power.sqrt() + 1e-8)
        self.weights.addcmul_(direction, norms(self.moment) / norms(direction), value=-rate)
        self.average.lerp_(self.weights, 0.1)
        self.grads.zero_()


def main() -> None:
    torch.manual_seed(0)
    inputs = torch.randn(512, 4)
    targets = inputs.sin().sum(1, keepdim=True)
    model = nn.Sequential(
        nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 1)
    )
    optimiser = Optimiser(list(model.parameters()))

    def loss() -> Tensor:
        return F.mse_loss(model(inputs), targets)

    print(f"loss at the start: {loss().item():.4f}")
    for _ in range(300):
        loss().backward()
        optimiser.step(0.1)
    optimiser.weights.copy_(optimiser.average)
    print(f"loss of the averaged weights: {loss().item():.4f}")


if __name__ == "__main__":
    main()
