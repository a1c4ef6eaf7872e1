# `detect` with a heatmap for each point, on a frozen DINOv2-small, from cached features.
{}  # The experiment's defaults
