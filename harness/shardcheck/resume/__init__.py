"""`shardcheck resume`: does a script that is started again on its checkpoint go on where it was?"""
