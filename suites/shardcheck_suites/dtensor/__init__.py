"""Device meshes, and DTensor's placements, redistributions and random numbers."""
