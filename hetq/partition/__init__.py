"""Which ops run where: regions, their verdicts, and the loop that settles them."""
