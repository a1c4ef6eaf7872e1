# Fine-tunes an EfficientNet-B0 from ImageNet, down to stride 16, for a model that is quick to serve.
recipe: detect/small
