# ICNet on a ResNet-18 from ImageNet. Mean IoU 0.757 on three breeds.
{}  # The experiment's defaults
