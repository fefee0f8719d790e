"""How tests are shared among pytest's workers."""

from xdist.scheduler import LoadFileScheduling

CLUSTER = "tests/cluster/"


class ByFileAndCluster(LoadFileScheduling):
    """A file is one piece of work, and so is all of tests/cluster: the longest, so the first.

    The files at the top of tests/integration come next: they have few tests, but long ones.
    """

    def _split_scope(self, nodeid):
        return CLUSTER if nodeid.startswith(CLUSTER) else super()._split_scope(nodeid)

    def _assign_work_unit(self, node):
        at_the_top = [
            scope for scope in self.workqueue if scope.startswith("tests/integration/test_")
        ]
        for scope in (*at_the_top, CLUSTER):
            if scope in self.workqueue:
                self.workqueue.move_to_end(scope, last=False)
        super()._assign_work_unit(node)
