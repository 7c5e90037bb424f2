"""Renders a summary for the terminal, and as HTML, Markdown, CSV and JUnit."""
