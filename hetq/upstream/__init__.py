"""Every use of a private upstream API, and every patch of upstream."""
