"""The rollout gate, which decides whether to promote, hold or reject a candidate.

The gate compares a candidate with the reference, one conversation at a time. For each limit, such
as missed writes or cost, it measures how much more often the candidate differs than the control
does. A sequential test then says whether that limit is met, broken or still undecided. Any broken
limit rejects the candidate. It is promoted once every limit that has data is met and nothing
blocks it. Otherwise the verdict is hold.

The modules, in the order in which a verdict is reached:

1. `query` loads a summary row for each conversation. Start at `read_gate`.
2. `evidence` holds those rows, and says which conversations have settled.
3. `measures` turns the settled rows into a rate for each limit.
4. `reviews` estimates, from people's reviews, who was right where the two sides differ.
5. `limits` tests each rate, with the statistics in `stats.betting`.
6. `assessment` gathers the tests, and finds the blockers: other reasons not to promote.
7. `decision` gives the verdict, `explanation` and `wording` put it in sentences, and `results`
   defines what the caller gets.

Only `query` reads the store; the other steps are pure. `rollout` serves the web pages. Once a
candidate has live traffic, `canary` judges that, and `read_gate` joins the two verdicts.
"""
