"""A child process that can reach only an allow list and write only to a scratch folder."""
