# Asynchronous workers that each take a whole batch, so runs do not repeat exactly. Their ports are open to the network.
#   python train.py --experiment=vgg16_custom --config_file=configs/runtime/parameter_server.yaml --data=PATH
# With TF_CONFIG set, the chief, the workers and the servers are taken from there.
runtime:
  distribution_strategy: parameter_server
  workers: null  # one a GPU, or two on a CPU
  parameter_servers: 1
  stall_timeout_s: 600
