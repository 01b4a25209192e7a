"""A tier takes updates from its children: clients on a Grid, or local or remote edges."""

from .discovery import wait_for_nodes
from .edge_samples import edge_sample_sizes, edge_samples
from .hooks import Claim, FaultInjector, Observer, Trial
from .options import EdgeOptions, Options
from .privacy import PrivateMean
from .remote_edges import EdgeServer
from .rule_state import load_state, save_state
from .state import MAX_LOST_ROUNDS, Place, RoundReport, RoundState, stop_if_lost
from .statistics import MethodRequest, Range, as_record
from .topology import Client, Topology
