"""What leaves the app, other than the `.pte` and the report."""
