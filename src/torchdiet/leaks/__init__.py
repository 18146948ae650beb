"""Find out what a step leaves behind, who holds it, and what a notebook hides."""
