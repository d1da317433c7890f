"""Who is on the device, what trains them, and where the run is kept."""
