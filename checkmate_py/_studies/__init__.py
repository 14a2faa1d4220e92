"""Tools for studying schedules: `comparison`, `report` and `max_batch`."""
