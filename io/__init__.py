"""Files in and out. Nothing here knows how a model is trained."""
