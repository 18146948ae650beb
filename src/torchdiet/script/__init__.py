"""`torchdiet memory` and `torchdiet leaks`: watch a script that does not mark its own steps.

runner.py          runs the script as `python` would, and prints the result. Start here
step_events.py     reports each optimizer step, backward call, loop iteration and call of a model
step_detector.py   chooses the event that marks a step, and decides when to stop the script
validations.py     notices a validation between two training steps
checkpoints.py     keeps `torch.save` from replacing the user's checkpoints
watchdog.py        ends the process if the script will not stop
memory.py          the peak of the steps, by line
remedies.py        the remedies that fit that peak
leaks.py           what grows from step to step, and from validation to validation
"""
