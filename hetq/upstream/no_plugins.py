"""Importing this keeps pydantic from searching every installed package for plug-ins.

That search slows the start of the command line. pydantic's own switch is an environment variable,
which a watched script would inherit.
"""

from pydantic.plugin import _loader

_loader._plugins = {}
