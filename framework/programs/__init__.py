"""Programs, and the mode that records into them. `framework.static` offers them to users."""
