"""Instance segmentation: a detector with a mask for each object."""
