"""The compiled loops behind the CPU's variants. They take arrays, so another process can compile them without torch."""
