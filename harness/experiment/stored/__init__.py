"""Results of earlier runs, as the sides of a gate or a comparison."""
