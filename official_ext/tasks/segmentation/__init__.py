"""Semantic segmentation of photographs: ICNet and PSPNet."""
