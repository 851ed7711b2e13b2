"""Which processes are captured, and how, within the budgets. `record` uses only the choice of strategies."""
