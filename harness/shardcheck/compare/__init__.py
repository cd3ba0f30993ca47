"""`shardcheck compare`: a script's ranks run first, and one process then follows on their data.

`recording`, `reference`, `parameter_matching` and the `data` modules run in the ranks, and leave
records on disk. In the controller, `decision` says what to try next, `runs` starts it, and
`comparison` measures the records.
"""
