"""The rules by which earlier releases read a user's files, and the one place that chooses.

A run folder holds no pixels, so a run resumes and evaluates only if its files are read and split
as they were. Nothing here may change. Before changing the meaning of a step that these readers
inherit, copy it here, and raise ``READER``.
"""

from fedflower.core.version import READER
from fedflower.data.files.reader import Reader
from fedflower.data.files.released.reader_1 import Reader1
from fedflower.data.files.released.reader_2 import Reader2

READERS: dict[int, Reader] = {1: Reader1(), 2: Reader2(), READER: Reader()}
