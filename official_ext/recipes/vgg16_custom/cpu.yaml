# VGG16 at a quarter of its width, from scratch. It has no score of its own. With few images, use --recipe=resnet.
{}  # The experiment's defaults
