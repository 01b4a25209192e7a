"""The tags that each setting carries."""

import enum


class Tag(enum.Flag):
    """Who needs a setting, which decides where it is sent and when it may change."""

    SERVER = enum.auto()  # the cloud alone; it is sent nowhere
    CLIENT = enum.auto()  # sent to deployed clients, for their training
    EDGE = enum.auto()  # sent to deployed edges
    PARTITION = enum.auto()  # decides who holds what; sent to clients that use a named data set
    NODE = enum.auto()  # a deployed client's operator may set it
    SIMULATION = enum.auto()  # has no place in a deployment
    RESUMABLE = enum.auto()  # says how long or where a run goes on, so a resume may change it
