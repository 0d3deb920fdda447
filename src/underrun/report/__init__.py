"""Shows an analysis to people: in the terminal, or as one HTML page."""
