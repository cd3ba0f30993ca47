"""`shardcheck compare`: a script's ranks run first, and one process then follows on their data.

`rank`, `recording`, `following`, `data` and `matching` run in ranks. `runs`, `judging` and
`outcome` run in the controller. `store` is what lies between them on disk.
"""
