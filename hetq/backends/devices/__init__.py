"""Device profiles: what a device's runtime has, as data."""

from hetq.backends.devices.catalogue import HOST, broken, known, load_profile
from hetq.backends.devices.profile import Profile

__all__ = ["HOST", "Profile", "broken", "known", "load_profile"]
