# A process a device, with gradients averaged by Horovod. Install it first: official-ext install-horovod
#   python train.py --experiment=icnet_pets --config_file=configs/runtime/horovod.yaml --data=PATH
# Under horovodrun, mpirun or srun the ranks are taken from there.
runtime:
  distribution_strategy: horovod
  workers: null  # one a GPU, or two on a CPU
  stall_timeout_s: 600
  # gradient_compression: float16  # halves the traffic, and rounds the gradients
