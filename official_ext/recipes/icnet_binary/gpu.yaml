# For the whole data set on one GPU. It has not been run.
recipe: icnet_custom/gpu
