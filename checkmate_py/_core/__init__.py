"""Problems, schedules, their files and the simulator: plain data, with no torch."""
