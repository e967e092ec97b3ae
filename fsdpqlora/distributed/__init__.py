"""Sets up the process group and the devices, and coordinates the ranks."""
