"""A simulated GPU, on which work takes as long as a test says."""

from contextlib import contextmanager

UNPRICED_US = 1.0  # a replay of a graph in which nothing has a price


class Card:
    """As on a real one, the host's clock sees queued work only once it waits, and a capture runs nothing."""

    def __init__(self):
        self.host_us = self.device_us = 0.0
        self.capturing = None
        self.replays = 0
        self.paid = False
        self.slowdowns = iter(())  # a factor for each coming replay

    def spend(self, us, host_us=0):
        if self.paid:
            return
        self.host_us += host_us
        if self.capturing:
            self.capturing.us += us
        else:
            self.device_us = max(self.device_us, self.host_us) + us

    def priced(self, function, us, host_us=0):
        """The function, taking that long on the card, after that long on the host, whatever it calls."""

        def call(*args, **kwargs):
            self.spend(us, host_us)
            before, self.paid = self.paid, True
            try:
                return function(*args, **kwargs)
            finally:
                self.paid = before

        return call

    def synchronize(self):
        self.host_us = self.device_us = max(self.host_us, self.device_us)

    def perf_counter(self):
        return self.host_us / 1e6

    @contextmanager
    def graph(self, graph):
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None


class Graph:
    card: Card
    us = 0

    def replay(self):
        self.card.replays += 1
        self.card.spend((self.us or UNPRICED_US) * next(self.card.slowdowns, 1))


class Event:
    card: Card

    def __init__(self, enable_timing):
        self.synchronize = self.card.synchronize

    def record(self):
        self.us = max(self.card.device_us, self.card.host_us)

    def elapsed_time(self, end):
        assert self.card.host_us >= end.us, "the event has not happened yet"
        return (end.us - self.us) / 1e3
