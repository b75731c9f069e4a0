"""Two made-up NPUs. Each has an adapter, and a toolchain that is imported only to lower."""
