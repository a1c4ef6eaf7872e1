# A light neck and an anchor-free head on a frozen DINOv2-small, from cached features.
{}  # The experiment's defaults
