"""Each example's labels set against its prediction: its own results, and how likely the labels are to be wrong."""
