"""Everything that listens to a run: the progress bar, TensorBoard, MLflow and the report."""
