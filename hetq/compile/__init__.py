"""One region from float ops to compiled delegates: quantize, then lower."""
