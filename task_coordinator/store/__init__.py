"""Every change to stored state, and all SQL. `transitions` is the state machine."""
