"""Tables: reading them from files, and finding their rows and columns."""
