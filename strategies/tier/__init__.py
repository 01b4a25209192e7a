"""A tier, and its parts: children, aggregators, payloads, and the links between processes."""

from ..report import Place, RoundReport
from ..state import MAX_LOST_ROUNDS, RoundState, stop_if_lost
from ..topology import Client, Topology
from .checked import class_model
from .children import Clients
from .clocks import WAIT_FOR_ALL, Clock, Job
from .context import Claim, FaultInjector, Observer, Trial
from .discovery import wait_for_nodes
from .edges import edge_quotas, edge_sample, edge_sample_sizes
from .options import EdgeOptions, Options, Privacy, SimulatedSums
from .privacy import gaussian
from .remote import EdgeServer
from .schedules import Buffered, OverSelect, Schedule
from .secure_mod import SecureMod
from .statistics import STATISTICS, MethodRequest, Range, Statistics
from .update import MODEL, NoUpdate, Step, Update
