# ICNet on a ResNet-18 from ImageNet. Mean IoU 0.757 on three breeds, in 4.4 minutes on two cores.
{}  # The experiment's defaults
