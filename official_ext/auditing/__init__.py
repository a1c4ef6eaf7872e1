"""Results of single examples, and the ranking of labels by how likely they are wrong."""
