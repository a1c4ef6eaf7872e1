# A light decoder on a frozen DINOv2-small, from cached features.
{}  # The experiment's defaults
