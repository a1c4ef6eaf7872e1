# A residual network on the logarithm of the bands. Mean IoU 0.478 on 3,275 Sentinel-2 patches.
{}  # The experiment's defaults
