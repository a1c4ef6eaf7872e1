# ICNet on a ResNet-18 from ImageNet, with turns for views from above. F1 0.813 on roads.
{}  # The experiment's defaults
