"""MIG layouts, and the pure rules for getting from one to another."""
