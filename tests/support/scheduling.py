"""How tests are shared among pytest's workers."""

from xdist.scheduler import LoadFileScheduling

CLUSTER = "tests/cluster/"


class ByFileAndCluster(LoadFileScheduling):
    """A file is one piece of work, and so is all of tests/cluster: the longest, so the first."""

    def _split_scope(self, nodeid):
        return CLUSTER if nodeid.startswith(CLUSTER) else super()._split_scope(nodeid)

    def _assign_work_unit(self, node):
        if CLUSTER in self.workqueue:
            self.workqueue.move_to_end(CLUSTER, last=False)
        super()._assign_work_unit(node)
