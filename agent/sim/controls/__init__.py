"""What can be done to a node that runs, by subject. `SimNode` has the methods of them all."""
