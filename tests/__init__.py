"""The tests. Every worker of pytest imports this, and so does each script among them."""

import atexit
import gc

# As in a command. A process that loads a framework would otherwise spend a third of its time on
# going through the modules, mostly as it ends.
gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
