"""Growing trees, and what is done with them."""
