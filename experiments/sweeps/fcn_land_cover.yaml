# official-ext tune experiments/sweeps/fcn_land_cover.yaml --data=PATH --model_dir=runs/land_cover_sweep
experiment: fcn_land_cover
recipe: cpu
# A quarter of the recipe's length. For the final model, train best.yaml with trainer.train_steps=2000.
params_override:
  trainer.train_steps: 500

metric: mean_iou
trials: 8
sampler: tpe
pruner: median

space:
  trainer.optimizer_config.learning_rate.cosine.initial_learning_rate: {log_uniform: [3e-4, 3e-2]}
  task.model.filters: {choice: [16, 32, 48]}
  task.model.residual_blocks: {integer: [0, 2]}
  task.augmentation.gain: {uniform: [0, 0.3]}
