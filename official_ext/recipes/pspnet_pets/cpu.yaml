# PSPNet on a ResNet-18 from ImageNet. Mean IoU 0.741 on three breeds.
{}  # The experiment's defaults
