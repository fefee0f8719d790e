"""The scripted agent and models of `shadowloop demo`."""
