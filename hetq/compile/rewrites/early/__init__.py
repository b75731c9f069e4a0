"""The rewrites that come before quantizing."""
