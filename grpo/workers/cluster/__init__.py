"""Runs the executor's workers on the nodes of a Ray cluster.

    the run                 a child of the run        an actor on each node      its child       its children
    cluster.py, node.py  ─  driver.py            ═══  relay.py               ─   host.py     ─   the workers

Ray finds the nodes, starts the actors and carries the bytes. Only the driver and the actor have Ray in them. Ray ends
its process when it loses its head, and takes over signals, neither of which a learner can afford.

The host is to a node's workers what the run is to its own: it confines them, and their keepers clean up when it dies.
"""
