"""Copies runs and sweeps to MLflow, in the background. The run's directory stays the record."""
