"""The border to Flower: Grids, the exchange of messages, and the arrays and metrics in them."""

from .arrays import Arrays, ModelSpec, decode, from_record, records_of, to_local_record, to_record
from .exchange import Exchange, reason_of
from .grid import PREFETCH_BYTES, FlowerGrid, GridWrapper, ManagedGrid, managed
from .metrics import MAX_COUNT, Limits
