"""What an audit found, in numbers, in words and as a page."""
