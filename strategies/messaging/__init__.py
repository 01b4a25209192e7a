"""The border to Flower's Grid: the message window, reply checks and arrays."""

from .arrays import Arrays, decode, from_record, records_of, to_record
from .exchange import Exchange
from .limits import Limits
from .model_spec import ModelSpec
from .replies import MAX_COUNT, Update, reason_of
