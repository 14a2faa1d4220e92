"""The mixed-integer program: `candidates` chooses its search space, `milp` states it, `backends` solve it."""
