"""Simulated GPUs and their driver, on the lab's node."""

import json
import sys

STATE = "/var/lib/gpu-sim"


class Simulator:
    def __init__(self, node):
        self.node = node

    def __call__(self, action, *arguments):
        """Run `gpu-agent sim ACTION / ARGUMENTS` on the node."""
        return self.node.run(sys.executable, "-m", "agent", "sim", action, "/", *arguments)

    def create(self, *options):
        """With no options: 8 A100s, and a driver on the host."""
        self("create", "--live", *options)

    def destroy(self):
        if self.node.glob(STATE):
            self("destroy")

    def show(self):
        return json.loads(self("show", "--json"))
