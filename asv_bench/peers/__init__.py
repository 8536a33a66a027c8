"""The peers, each at its best settings. They are imported only in their own environment."""

import importlib


def peers_of(work):
    """The contenders for a work, by name."""
    return importlib.import_module(f"peers.{work.peers}").suited(work)
