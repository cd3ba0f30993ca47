"""`shardcheck compare`: a script's steps, judged by the oracle against those of a reference run.

`runs` and `outcome` are the controller's side, and import no torch. `rank` is the ranks'.
"""
