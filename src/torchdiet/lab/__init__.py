"""What the chapters share: size profiles, checked claims and example data.

This package changes with the book. It is not part of the library's public API.
"""

from torchdiet.lab.chapter import Chapter
from torchdiet.lab.data import brain, phantom
from torchdiet.lab.files import as_text, output_path, where
from torchdiet.lab.hardware import fast_half_type
from torchdiet.lab.scans import load_subject, save_prediction

__all__ = [
    "Chapter",
    "as_text",
    "brain",
    "fast_half_type",
    "load_subject",
    "output_path",
    "phantom",
    "save_prediction",
    "where",
]
