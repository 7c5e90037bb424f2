"""What people read: the terminal and Markdown."""
