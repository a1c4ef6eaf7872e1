# YOLO on a ResNet-18 from ImageNet. AP 0.569 and AP50 0.879 on BCCD.
{}  # The experiment's defaults
