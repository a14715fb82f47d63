"""From a user's table to binned pages on the workers."""
