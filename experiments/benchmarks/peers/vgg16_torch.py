"""Times the training step of VGG16 in PyTorch, at 32 x 32, on one batch held in memory."""

import argparse
import time

import torch
from measure import CORES, report
from torch import nn

SIZE = 32
CLASSES = 10
WARM_UP_STEPS = 3
# Convolutions, filters and dropout rate of each block.
BLOCKS = [(2, 64, 0.3), (2, 128, 0.4), (3, 256, 0.4), (3, 512, 0.4), (3, 512, 0.4)]


def build_model(width: float) -> nn.Module:
    """`width` scales the filters and the dense layers. PyTorch's default norm momentum is Keras' 0.9."""
    layers: list[nn.Module] = []
    channels = 3
    for convolutions, full_filters, dropout in BLOCKS:
        filters = max(1, round(full_filters * width))
        for index in range(1, convolutions + 1):
            layers += [nn.Conv2d(channels, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters)]
            layers += [
                nn.ReLU(inplace=True),
                nn.Dropout(dropout) if index < convolutions else nn.MaxPool2d(2),
            ]
            channels = filters
    units = max(1, round(512 * width))
    layers += [nn.Flatten(), nn.Dropout(0.5), nn.Linear(channels, units), nn.BatchNorm1d(units), nn.ReLU()]
    layers += [nn.Dropout(0.5), nn.Linear(units, units), nn.Linear(units, CLASSES)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=float, default=1.0, help="1 is the full model")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20, help="steps timed, after a warm-up")
    arguments = parser.parse_args()
    if arguments.width <= 0 or arguments.batch < 2 or arguments.steps < 1:
        parser.error("--width and --steps must be positive, and --batch at least 2")
    torch.set_num_threads(CORES)
    torch.manual_seed(0)
    model = build_model(arguments.width)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    images = torch.randn(arguments.batch, 3, SIZE, SIZE).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, (arguments.batch,))

    def train(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    train(WARM_UP_STEPS)
    start = time.perf_counter()
    train(arguments.steps)
    speed = arguments.steps * arguments.batch / (time.perf_counter() - start)
    report(peer="vgg16_torch", **vars(arguments), images_per_second=round(speed, 1))


if __name__ == "__main__":
    main()
