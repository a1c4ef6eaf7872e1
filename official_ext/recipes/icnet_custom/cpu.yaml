# icnet_pets' recipe, for longer. It has no score of its own.
{}  # The experiment's defaults
