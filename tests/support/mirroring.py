"""Show what step-mode shadowing would ask a candidate about the runs in a store."""

from shadowloop.server.shadowing.backfill import backfill
from tests.support.workspace import NO_DEFAULTS


def mirror(workspace, models, agent):
    """Return the chat requests that a candidate at `models` gets, in the order of the steps."""
    workspace.configure(
        NO_DEFAULTS
        + f'[agents."*".candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"\nconcurrency = 1'
        + '\napi = "chat"'
    )
    models.requests.clear()
    backfill(workspace.warehouse, agent, "mini")
    return models.requests
