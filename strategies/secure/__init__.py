"""Secure aggregation (Bonawitz et al. 2017, Figure 4), in its variant against an active server.

``member.py`` is a client's side and ``parent.py`` the server's. This package sums lists of arrays,
and knows no model or tier: ``tier/secure.py`` and ``tier/secure_mod.py`` connect it to those.
"""

from .keys import Signer
from .member import Ledger
from .messages import MAX_GROUP, MIN_GROUP, RECORD, ProtocolError, group_of, reply_bytes
