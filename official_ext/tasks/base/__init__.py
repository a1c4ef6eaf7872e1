"""The base task, and the parts that it is made of."""
