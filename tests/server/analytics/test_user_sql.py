"""A query opens only the tables that it names, and its answer does not depend on that."""

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.analytics.user_sql import VIEWS
from tests.support.chats import transcript


@pytest.mark.parametrize(
    "source", ["runs", '"RUNS"', "main.runs", "stored.runs", "query_table('ru' || 'ns')"]
)
def test_a_view_is_found_however_it_is_named(workspace, source):
    workspace.add_transcripts(transcript())
    assert workspace.value(f"SELECT count(*) FROM {source} CROSS JOIN steps") == 1


def test_a_misspelt_view_beside_a_right_one_gets_a_suggestion(workspace):
    with pytest.raises(InputError, match=r'Did you mean "(main\.)?findings"'):
        workspace.rows("FROM runs JOIN finding USING (run_id)")


def test_a_query_of_the_catalog_sees_the_views_that_it_does_not_name(workspace):
    query = "SELECT table_name FROM information_schema.tables WHERE table_name <> 'runs'"
    assert {name for (name,) in workspace.rows(query)} >= set(VIEWS) - {"runs"}
