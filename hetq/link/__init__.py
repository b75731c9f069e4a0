"""Lowered regions to one program: hand-offs, splicing and emission."""
