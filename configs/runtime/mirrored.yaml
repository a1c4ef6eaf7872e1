# One process, with a replica on each of the machine's GPUs. On a CPU, `workers` makes that many logical devices.
#   python train.py --experiment=icnet_pets --config_file=configs/runtime/mirrored.yaml --data=PATH
runtime:
  distribution_strategy: mirrored
  workers: null  # one a GPU
