"""The demo, which runs the nodes as child processes."""
