"""Takes a script to its end in little time, by skipping the steps that only repeat.

In a skipped step the model's forward returns stand-in outputs, and backward and the optimizer do
nothing. The script's own loop runs as ever, and so brings it to each evaluation, save and epoch.
"""
