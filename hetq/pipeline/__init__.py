"""One model with its data, and one plan for it on the way from prediction to verification."""
