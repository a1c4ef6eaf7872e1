"""Picks the strategy that the config names."""

import importlib

from official_ext.config import RuntimeConfig
from official_ext.distribute.cluster import Cluster


def connect(runtime: RuntimeConfig) -> Cluster:
    """Sets up the devices and joins the other processes. Call it before any TensorFlow op runs."""
    name = "mirrored" if runtime.distribution_strategy == "one_device" else runtime.distribution_strategy
    cluster: Cluster = importlib.import_module(f"official_ext.distribute.{name}").connect(runtime)
    return cluster


def this_machine(runtime: RuntimeConfig) -> Cluster:
    """One process, for scoring and exporting a run whichever strategy trained it."""
    on_cpu = runtime.num_gpus == 0
    return connect(RuntimeConfig(distribution_strategy="one_device", num_gpus=0 if on_cpu else None))
