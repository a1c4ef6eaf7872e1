# The detector of `detect` with a branch for masks, on a frozen DINOv2-small, from cached features.
{}  # The experiment's defaults
