"""What the plugins share: immutable snapshots, and the bus that announces new ones."""
