"""Several layers at once: the circuit behind one decision, and the flow between units over a data set."""
