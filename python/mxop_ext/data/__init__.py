"""Face data sets for Gluon's ``DataLoader``, and verification on files of pairs."""

from .errors import DataError, DataWarning
from .folders import FaceFolders
from .records import FaceRecords
from .verification import Verification, verify

__all__ = ["DataError", "DataWarning", "FaceFolders", "FaceRecords", "Verification", "verify"]
