"""Models and their data, from the forms in which people have them."""
