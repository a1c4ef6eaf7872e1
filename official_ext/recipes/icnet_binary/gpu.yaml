# For the whole data set on one or more GPUs. It has not been run.
recipe: icnet_custom/gpu
