# PSPNet on a ResNet-18 from ImageNet. Mean IoU 0.741 on three breeds, in 4.6 minutes on two cores.
{}  # The experiment's defaults
