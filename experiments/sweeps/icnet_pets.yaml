# official-ext tune experiments/sweeps/icnet_pets.yaml --data=PATH --model_dir=runs/pets_sweep
# It needs Horovod: official-ext install-horovod
experiment: icnet_pets
recipe: cpu
# In epochs, so that every batch size sees the same number of images.
params_override:
  trainer.epochs: 15
strategy: horovod
workers: 2

metric: mean_iou
trials: 8
sampler: tpe
pruner: median

space:
  trainer.optimizer_config.learning_rate.cosine.initial_learning_rate: {log_uniform: [1e-4, 1e-1]}
  task.train_data.global_batch_size: {choice: [32, 64, 128]}
