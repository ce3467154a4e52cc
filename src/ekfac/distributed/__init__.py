"""Running on several ranks.

`RankGroup`, in `group.py`, wraps a process group with the few collectives that the library needs.
With one rank they all do nothing, so other code seldom has to ask how many there are. Each
collective reports to `waiting.py`, which warns if some rank is late. `shards.py` deals with
DTensors: it reads their local shards, and its `Route` moves them to one rank and back.
"""
