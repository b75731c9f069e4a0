"""What the float model's tensors hold on the user's data, and which ops that keeps in float."""
