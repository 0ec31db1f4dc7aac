"""HTML, Markdown and CSV reports on run directories."""
