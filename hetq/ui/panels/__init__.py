"""All that a tab shows in HTML: the frame of the app, and the panel of each page."""
