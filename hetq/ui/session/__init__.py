"""What is open, shared by all tabs, and what each tab is looking at."""
