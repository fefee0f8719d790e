"""Judge models, which compare replies and apply judged assertions."""
