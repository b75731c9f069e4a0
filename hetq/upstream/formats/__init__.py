"""The files that ExecuTorch writes, read without torch."""
