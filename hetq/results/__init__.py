"""What hetq tells its users, as values. It imports no torch."""
