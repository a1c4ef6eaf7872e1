"""Image classification: VGG16, or a pretrained ResNet."""
