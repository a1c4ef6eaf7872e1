"""`predict --labels`: predictions as a data set that labelling tools import, and that `check` reads back."""
