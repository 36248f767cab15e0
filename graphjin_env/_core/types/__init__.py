"""Values, and the decision whether a reply is a grade. Nothing here opens a socket or a file."""
