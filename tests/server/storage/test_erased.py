import pytest

from shadowloop.server.facts.fact import Fact
from shadowloop.server.storage.fact_writer import Committer, FactWriter
from shadowloop.server.storage.state_files import FOREVER, ErasedFile


def span_of(trace_id):
    return Fact("span", trace_id, trace_id, 0, [b"body"], b"envelope")


def test_a_note_that_is_restored_by_itself_refuses_what_was_erased(workspace):
    ErasedFile(workspace.store.backend).add({"erased": FOREVER})
    (workspace.store.root / "removals/erased.version").unlink()

    with FactWriter(workspace.store) as writer:
        assert writer.commit([span_of("erased"), span_of("other")]) == 1


def test_a_damaged_note_is_an_outage_which_senders_wait_out(workspace):
    ErasedFile(workspace.store.backend).add({"erased": FOREVER})
    note = workspace.store.root / "removals/erased.json"
    note.write_text("{")

    with FactWriter(workspace.store) as writer, Committer(writer) as committer:
        with pytest.raises(OSError, match=r"erased\.json is damaged"):
            committer.submit([span_of("other")]).result()
        note.unlink()
        committer.submit([span_of("other")]).result()
