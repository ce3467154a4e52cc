"""The preconditioning methods. A state holds one layer's statistics, and solves with them.

`base.py` defines the interface, which users may implement too. `kfac.py` and `ekfac.py` have the
textbook methods, for a numeric `eps`. `automatic.py` has their variants for `eps="auto"`. States
see only a `Shape` and a `Batch`, and know nothing of layer types, hooks or ranks.
"""
