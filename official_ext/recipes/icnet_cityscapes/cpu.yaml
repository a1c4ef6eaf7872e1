# ICNet on a ResNet-18 from ImageNet, at a quarter of the size. It has not been run on Cityscapes.
{}  # The experiment's defaults
