"""Work on whole models."""
