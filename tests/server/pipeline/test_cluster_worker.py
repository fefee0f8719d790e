import operator
import pickle

from shadowloop.server.config.root import Config
from shadowloop.server.pipeline.dask import worker


def test_a_task_that_fails_raises_nothing_for_dask_to_log_with_its_facts():
    share = pickle.dumps((operator.add, "a user's words"))

    answer = worker.perform("worker 1", worker.pack_config(Config()), share)

    assert answer == "on worker 1, a task failed with TypeError"
