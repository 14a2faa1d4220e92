"""The mixed-integer programs, and the `backends` that solve them.

`milp` is exact among the steps that `candidates` lists. `relaxation` holds for every schedule, and `sketch` makes a
plan of its solution.
"""
