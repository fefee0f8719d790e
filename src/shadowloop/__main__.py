"""`python -m shadowloop`, which runs the command line."""

import sys

from shadowloop.records.errors import ShadowloopError, require_server

try:
    require_server("The command line")
except ShadowloopError as error:
    print(error, file=sys.stderr)
    sys.exit(2)

from shadowloop.server.cli.main import main

main()
