"""The mixed-integer program: `candidates` chooses its search space, `program` states it, `backends` solve it."""
