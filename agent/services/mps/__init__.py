"""MPS. The agent says in a file which daemons it wants; the keeper, which may outlive it, runs them."""
