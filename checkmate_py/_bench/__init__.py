"""Tools for studying schedules: `comparison`, `report` and `max_batch`. Nothing else in the library imports them."""
