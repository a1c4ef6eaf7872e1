"""What single-device code may ask of its strategy: sums across replicas, a norm layer, random keys."""

from official_ext.replica.collectives import Collectives, count, sum_across, using
from official_ext.replica.dropout import Dropout, keyed, uniform
from official_ext.replica.norm import BatchNorm

__all__ = ["BatchNorm", "Collectives", "Dropout", "count", "keyed", "sum_across", "uniform", "using"]
