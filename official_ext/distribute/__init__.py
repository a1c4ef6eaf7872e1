"""Training on several devices and processes: `cluster.Cluster`, and `strategies`, which picks one."""
