# Several processes in step, through TensorFlow's own collectives. Their ports are open to the network.
#   python train.py --experiment=icnet_pets --config_file=configs/runtime/multi_worker_mirrored.yaml --data=PATH
# With TF_CONFIG set, the workers are taken from there.
runtime:
  distribution_strategy: multi_worker_mirrored
  workers: null  # one a GPU, or two on a CPU
  stall_timeout_s: 600
