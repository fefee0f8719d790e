"""The report, and the tables and sentences in which figures are shown."""
