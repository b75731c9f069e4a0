"""Work that runs in other processes: what a job is, and how it is keyed, cached and awaited."""
