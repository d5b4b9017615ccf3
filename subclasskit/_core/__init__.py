"""What annotations, wrappers and modes share."""
