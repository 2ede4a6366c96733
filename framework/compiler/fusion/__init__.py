"""What both backends do with a graph: read values through views, and fuse ops into loop nests.

A `schedule` walks the nodes and hands them to the `fuser`, which gives a `nest` for each group of
ops. How a nest runs is the backend's affair.
"""
