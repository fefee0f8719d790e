"""Assembly: turning facts into the derived tables.

A span's fact passes through these modules, in this order:

1. `assembler` holds the lock, and reads the facts that the tables do not yet include.
2. `batch` collects them, and loads the stored traces of the same conversations. The work is done
   by an `executor`, in this process or on `dask`. It matches `feedback` to its runs.
3. `traces` keeps the facts of one trace, and has `normalize` build its runs.
4. `trace_rows` makes the trace's rows. On the way, `conversations` applies the breakers and the
   assertions, `shadow_runs` turns each candidate's answers into a run, and `shadow_pairs` compares
   that with the recorded one. Each run leaves a summary (`run_summaries`).
5. `cases` works from those summaries. It groups a case's runs into `trials`, and compares them
   with the trial of the version that `references` names.
6. `batch` appends all the `rows` as one segment. `tables` lists their columns.

Readers call `assembler.catch_up`, and then query the tables through `warehouse`. `subjects` and
`removals` serve erasure and retention.
"""
