"""Training on several devices and processes: `cluster.Cluster`, then one module a strategy."""
