"""A public import path of `Line`, which is defined in `measure/user_code.py`."""

from torchdiet.measure.user_code import Line as Line
