"""Trains a U-Net with an ImageNet ResNet-18 on Oxford-IIIT Pet trimaps, and scores the test list."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
from measure import CORES, report
from PIL import Image
from torch.nn import functional

SIZE = 128
BATCH = 16
STEPS = 300
LEARNING_RATE = 1e-3
CLASSES = 3
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def read_split(data: Path, split: str) -> tuple[torch.Tensor, list[Image.Image]]:
    """The resized, normalised images of a list, and its trimaps at their own sizes."""
    lines = (data / "annotations" / f"{split}.txt").read_text().splitlines()
    images, trimaps = [], []
    for name in (line.split()[0] for line in lines if line.strip()):
        with Image.open(data / "images" / f"{name}.jpg") as image:
            images.append(np.array(image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)))
        with Image.open(data / "annotations" / "trimaps" / f"{name}.png") as trimap:
            trimaps.append(trimap.copy())
    return (torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255 - MEAN) / DEVIATION, trimaps


def class_indices(trimap: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(trimap)).long() - 1


def build_model() -> torch.nn.Module:
    model = smp.Unet("resnet18", encoder_weights=None, classes=CLASSES)
    model.encoder.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
    return model.to(memory_format=torch.channels_last)


def shuffled_batches(count: int) -> Iterator[torch.Tensor]:
    """STEPS full batches of indices, in a new order each epoch."""
    epochs = STEPS * BATCH // count + 1
    yield from torch.cat([torch.randperm(count) for _ in range(epochs)]).split(BATCH)[:STEPS]


def train(model: torch.nn.Module, images: torch.Tensor, trimaps: list[Image.Image]) -> None:
    masks = torch.stack([class_indices(t.resize((SIZE, SIZE), Image.Resampling.NEAREST)) for t in trimaps])
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=STEPS)
    model.train()
    for step, indices in enumerate(shuffled_batches(len(images)), 1):
        inputs, targets = images[indices], masks[indices]
        flipped = torch.rand(BATCH) < 0.5
        inputs[flipped], targets[flipped] = inputs[flipped].flip(-1), targets[flipped].flip(-1)
        loss = functional.cross_entropy(model(inputs.contiguous(memory_format=torch.channels_last)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


@torch.inference_mode()
def mean_iou(model: torch.nn.Module, images: torch.Tensor, trimaps: list[Image.Image]) -> float:
    """Mean IoU over all pixels of the split, with the logits resized to each trimap's own size."""
    model.eval()
    batches = (batch.contiguous(memory_format=torch.channels_last) for batch in images.split(BATCH))
    confusion = torch.zeros(CLASSES, CLASSES, dtype=torch.long)
    for logits, trimap in zip(torch.cat([model(batch) for batch in batches]), trimaps, strict=True):
        truth = class_indices(trimap)
        predicted = functional.interpolate(logits[None], truth.shape, mode="bilinear")[0].max(0).indices
        pairs = (truth * CLASSES + predicted).flatten()
        confusion += torch.bincount(pairs, minlength=CLASSES**2).view(CLASSES, CLASSES)
    hits = confusion.diag()
    return (hits / (confusion.sum(0) + confusion.sum(1) - hits)).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of images/ and annotations/")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(CORES)
    torch.manual_seed(arguments.seed)
    model = build_model()
    train(model, *read_split(arguments.data, "trainval"))
    report(peer="unet", seed=arguments.seed, mean_iou=mean_iou(model, *read_split(arguments.data, "test")))


if __name__ == "__main__":
    main()
