"""Using a trained model: the predictor, and `predict` on images, scenes and video."""
