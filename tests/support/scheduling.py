"""How tests are shared among pytest's workers."""

from xdist.scheduler import LoadFileScheduling

# Each worker starts its own servers, so the files that can share one are a single piece of work.
SERVER_GROUPS = {
    "deployment": ("tests/cluster/test_deployment.py", "tests/cluster/test_chart.py"),
    "kafka": (
        "tests/cluster/test_kafka_",
        "tests/cluster/test_collectors.py",
        "tests/cluster/test_shared_shadows.py",
    ),
    "s3": ("tests/cluster/test_s3_", "tests/cluster/test_duties_on_s3.py"),
}
# One worker would still be at these long after the others had finished. Their tests share nothing.
SPLIT_FILES = (
    "tests/integration/server/gate/test_planted_candidates.py",
    "tests/integration/server/gate/test_simulation.py",
)
# xdist starts with the files that have the most tests. These have few tests, but long ones.
# The servers' tests mostly wait, so the work that comes next is of the kind that fills a core.
STARTED_FIRST = (
    *SERVER_GROUPS,
    "tests/integration/server/cli/test_demo.py",
    "tests/cluster/",
    "tests/integration/test_",
    "tests/integration/server/cli/",
    *SPLIT_FILES,
    "tests/integration/benchmarks/",
    "tests/integration/docs/",
    "tests/test_",
)


class ByFileAndServer(LoadFileScheduling):
    """Gives a worker one file, one server group or one long test at a time, the longest first."""

    def _split_scope(self, nodeid):
        if nodeid.startswith(SPLIT_FILES):
            return nodeid
        groups = (name for name, prefixes in SERVER_GROUPS.items() if nodeid.startswith(prefixes))
        return next(groups, None) or super()._split_scope(nodeid)

    def _assign_work_unit(self, node):
        for prefix in reversed(STARTED_FIRST):
            for scope in [scope for scope in self.workqueue if scope.startswith(prefix)]:
                self.workqueue.move_to_end(scope, last=False)
        super()._assign_work_unit(node)
