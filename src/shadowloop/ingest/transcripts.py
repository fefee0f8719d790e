"""A transcript to a fact."""

import orjson
from pydantic import ValidationError

from shadowloop.records.errors import InputError
from shadowloop.records.facts import Fact, split_body
from shadowloop.records.ids import derive_id
from shadowloop.records.transcripts import Transcript
from shadowloop.records.validation import explain

DEFAULT_AGENT = "default"


def read_transcript(document: object, agent: str | None, position: int) -> Fact:
    """The envelope names the agent. `position` keeps the order of the import."""
    try:
        transcript = Transcript.model_validate(document)
        body = orjson.dumps(document)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    except orjson.JSONEncodeError:
        raise InputError("the values are nested more than 250 deep") from None
    agent = transcript.agent or agent or DEFAULT_AGENT
    # Spacing and key order do not make another run.
    run_id = derive_id(orjson.dumps(document, option=orjson.OPT_SORT_KEYS), agent)
    envelope = orjson.dumps({"agent": agent})
    return Fact("transcript", run_id, run_id, position, split_body(body), envelope)
