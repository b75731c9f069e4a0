"""Recording a user's own script, from inside its process. `hetq.seen` makes sense of the notes."""
