"""The four models that the benchmarks train, on random data."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True, slots=True)
class Workload:
    build: Callable[[], nn.Module]
    batch_size: int
    """Items a step on each rank."""
    item_shape: tuple[int, ...]
    classes: int | None
    """None for a model whose target has the shape of its input."""

    def batch(self, size: int | None = None, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        inputs = torch.randn(size or self.batch_size, *self.item_shape, device=device)
        if self.classes is None:
            return inputs, torch.randn_like(inputs)
        return inputs, torch.randint(self.classes, (len(inputs),), device=device)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.classes is None:
            return nn.functional.mse_loss(outputs, targets)
        return nn.functional.cross_entropy(outputs, targets)


def small() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn() -> nn.Module:
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10))


def wide(layers: int = 6) -> nn.Module:
    stack = [part for _ in range(layers) for part in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(*stack[:-1])


def transformer() -> nn.Module:
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(384, 6, 1536, dropout=0.0, batch_first=True) for _ in range(6))
    )


WORKLOADS = {
    "small": Workload(small, 64, (784,), 10),
    "cnn": Workload(cnn, 32, (1, 28, 28), 10),
    "wide": Workload(wide, 32, (2048,), None),
    "transformer": Workload(transformer, 4, (64, 384), None),
}
