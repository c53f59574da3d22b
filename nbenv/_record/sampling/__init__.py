"""Live readings: the sensors, the one thread that reads them, and their history."""
