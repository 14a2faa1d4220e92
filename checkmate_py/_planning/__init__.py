"""From a captured call of a model to its schedule: one in use, one from the cache, or a new one."""
