import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.server.storage.ranges import prefixes_before, range_name
from tests.support.crashes import Folders, check_removal, check_rewriting, erasing, expiring
from tests.support.examples import example_count


@pytest.mark.parametrize("remove", [erasing, expiring])
def test_a_removal_that_is_killed_at_any_point_is_finished_by_the_next(tmp_path, remove):
    check_removal(Folders(tmp_path), remove, restarts=1)


@pytest.mark.parametrize("seed", range(4))
def test_files_are_rewritten_safely_beside_readers_and_crashes(tmp_path, seed):
    check_rewriting(Folders(tmp_path), seed, steps=20)


@given(st.integers(1, 1200), st.integers(1, 1200))
@settings(max_examples=example_count(50))
def test_the_draft_of_a_commit_under_way_is_told_from_older_ones(first, next_commit):
    prefixes = tuple(prefixes_before("w1", next_commit))

    assert range_name("w1", first, first).startswith(prefixes) == (first < next_commit)
    assert not range_name("w1", next_commit, next_commit).startswith(prefixes)
    assert not range_name("w10", first, first).startswith(prefixes)
